package tensortest

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

// countingBackend counts a back end's buffers apart from the Device's own accounts.
type countingBackend struct {
	tensor.Backend
	live int
}

func (l *countingBackend) add(buffer tensor.Buffer, err error) (tensor.Buffer, error) {
	if err == nil {
		l.live++
	}
	return buffer, err
}

func (l *countingBackend) Alloc(size int) (tensor.Buffer, error) { return l.add(l.Backend.Alloc(size)) }
func (l *countingBackend) Borrow(host []byte) (tensor.Buffer, error) {
	return l.add(l.Backend.Borrow(host))
}

func (l *countingBackend) BorrowPacked(w tensor.Packed) (tensor.Buffer, error) {
	return l.add(l.Backend.BorrowPacked(w))
}

func (l *countingBackend) Free(buffer tensor.Buffer) {
	l.live--
	l.Backend.Free(buffer)
}

// withOptionalKernels returns the countingBackend as a back end that has the optional kernels of the one inside it.
func (l *countingBackend) withOptionalKernels() tensor.Backend {
	gradients, hasGradients := l.Backend.(tensor.AttentionGradients)
	scalars, hasScalars := l.Backend.(tensor.ScalarOperands)
	switch {
	case hasGradients && hasScalars:
		return struct {
			*countingBackend
			tensor.AttentionGradients
			tensor.ScalarOperands
		}{l, gradients, scalars}
	case hasGradients:
		return struct {
			*countingBackend
			tensor.AttentionGradients
		}{l, gradients}
	}
	return l
}

// outcome is a case's result and then the gradient of each input.
type outcome struct {
	shape  []int
	values [][]float64
}

// evaluate runs op forward, and backward from a fixed gradient that every dtype holds exactly.
func evaluate(
	t *testing.T, d *tensor.Device, dtype tensor.DType, shapes [][]int, inputs [][]float64, op Op,
) (o outcome) {
	t.Helper()
	upload := func(dtype tensor.DType, values []float64, shape []int) *T {
		narrow := tabulate(len(values), func(i int) float32 { return float32(values[i]) })
		return tensor.FromSlice(d, narrow).Reshape(shape...).Cast(dtype)
	}
	succeed(t, d.Scope(func() error {
		variables := tabulate(len(inputs), func(i int) *T { return upload(dtype, inputs[i], shapes[i]).Variable() })
		result := op(variables)
		o = outcome{result.Shape(), [][]float64{result.Float64s()}}
		random := rand.New(rand.NewPCG(3, 4))
		grad := tabulate(result.Len(), func(int) float64 { return float64(2*random.IntN(16)-11) / 16 })
		result.BackwardWith(upload(result.DType(), grad, o.shape))
		for _, variable := range variables {
			o.values = append(o.values, variable.Grad().Float64s())
		}
		return nil
	}))
	return o
}

// testOps compares each case's values and gradients with the oracle, and checks that
// nothing leaks and that a second run gives the same bits.
func testOps(t *testing.T, open Open, packed []tensor.Packed) {
	backend := &countingBackend{Backend: open(t)}
	d, oracle := tensor.NewDevice(backend.withOptionalKernels()), tensor.NewDevice(cpu.Default())
	defer func() { succeed(t, d.Close()) }()
	defer oracle.Close()

	random := rand.New(rand.NewPCG(5, 6))
	cases := append(Cases(random),
		unaryCase("Sum of many", func(x *T) *T { return x.Abs().Sum() }, 40_003),
		unaryCase("Sum of long columns", func(x *T) *T { return x.Sum(0) }, 1201, 5))
	for _, w := range packed {
		cases = append(cases, PackedCases(w)...)
	}
	forEachType(t, backend, floatTypes, func(t *testing.T, dtype tensor.DType) {
		for _, c := range cases {
			inputs, reference := c.Inputs(random), c.Op
			for _, values := range inputs {
				for i, value := range values {
					values[i] = rounded(dtype, float64(float32(value)))
				}
			}
			if c.Twin != nil {
				reference = c.Twin
			}
			t.Run(c.Name, func(t *testing.T) {
				want := evaluate(t, oracle, tensor.F64, c.Shapes, inputs, reference)
				run := func(precision tensor.Precision, tolerance float64) outcome {
					d.SetPrecision(precision)
					got := evaluate(t, d, dtype, c.Shapes, inputs, c.Op)
					if err := got.compare(want, tolerance); err != nil {
						t.Errorf("%s: %v", precisionNames[precision], err)
					}
					return got
				}
				// A case rounds several times on its way forward and back.
				got := run(tensor.Exact, 6*tolerance(dtype))
				if dtype == tensor.F32 {
					if err := evaluate(t, d, dtype, c.Shapes, inputs, c.Op).compare(got, 0); err != nil {
						t.Errorf("a second run differs: %v", err)
					}
					if c.Twin != nil {
						run(tensor.Fast, 2*fastTolerance)
					}
				}
				if backend.live != 0 || d.LiveBuffers() != 0 || d.LiveBytes() != 0 {
					t.Errorf("leaked %d buffers; the device counts %d, of %d bytes",
						backend.live, d.LiveBuffers(), d.LiveBytes())
				}
			})
		}
	})
}

func (o outcome) compare(want outcome, tolerance float64) error {
	if !slices.Equal(o.shape, want.shape) {
		return fmt.Errorf("the result is %v, want %v", o.shape, want.shape)
	}
	if err := Compare(o.values[0], want.values[0], tolerance); err != nil {
		return fmt.Errorf("result: %w", err)
	}
	for input, grad := range o.values[1:] {
		if err := Compare(grad, want.values[1+input], tolerance); err != nil {
			return fmt.Errorf("gradient of input %d: %w", input, err)
		}
	}
	return nil
}
