package tensor_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/tensortest"
)

// checkGradients holds a case's gradients against central differences in F64: at every
// element of a small input, and at a sample of a large one.
func checkGradients(d *tensor.Device, c tensortest.Case, random *rand.Rand) error {
	const step, probes = 1e-6, 48
	inputs, weightSeed := c.Inputs(random), random.Uint64()
	upload := func() (in []*T) {
		for i, values := range inputs {
			in = append(in, tensor.FromSlice(d, values).Reshape(c.Shapes[i]...))
		}
		return in
	}
	loss := func(in []*T) *T {
		result := c.Op(in)
		return result.Mul(d.Normal(seeded(weightSeed), tensor.F64, result.Shape()...)).Sum()
	}
	return d.Scope(func() error {
		variables := upload()
		for i := range variables {
			variables[i] = variables[i].Variable()
		}
		loss(variables).Backward()
		for i, values := range inputs {
			grad := variables[i].Grad().Float64s()
			var got, want []float64
			for _, at := range random.Perm(len(values))[:min(probes, len(values))] {
				center, slope := values[at], 0.0
				for _, side := range []float64{1, -1} {
					values[at] = center + side*step
					if err := attempt(d, func() { slope += side * loss(upload()).Item() / (2 * step) }); err != nil {
						return err
					}
				}
				values[at] = center
				got, want = append(got, grad[at]), append(want, slope)
			}
			if err := tensortest.Compare(got, want, 1e-6); err != nil {
				return fmt.Errorf("input %d of %v: %w", i, c.Shapes, err)
			}
		}
		return nil
	})
}

func TestRulesMatchCentralDifferences(t *testing.T) {
	d := newDevice(t)
	for seed := range uint64(3) {
		random := seeded(seed)
		packed := tensortest.FakePacked(tensor.BF16, 2+random.IntN(9), 2+random.IntN(9))
		for _, c := range slices.Concat(tensortest.Cases(random), tensortest.PackedCases(packed)) {
			if err := checkGradients(d, c, random); err != nil {
				t.Errorf("%s, seed %d: %v", c.Name, seed, err)
			}
		}
	}
	expectBuffers(t, "after all cases", d, 0)
}

// square is a custom op whose rule is right when factor is 2.
func square(x *T, factor float64) *T {
	return tensor.Apply("Square", []*T{x}, func(tape *tensor.Tape) (*T, tensor.Rule) {
		saved := tape.Save(x)
		return x.Mul(x), func(grad *T) []*T { return []*T{grad.Mul(saved).MulScalar(factor)} }
	})
}

func TestCentralDifferencesCatchAWrongRule(t *testing.T) {
	for _, factor := range []float64{2, 2.0001, math.NaN()} {
		c := tensortest.Case{Shapes: [][]int{{5}}, Op: func(in []*T) *T { return square(in[0], factor) }}
		if err := checkGradients(newDevice(t), c, seeded(1)); (err == nil) != (factor == 2) {
			t.Errorf("factor %g: got %v", factor, err)
		}
	}
}

// Rules skip the work and the tape for constant inputs, which must not change the other gradients.
func TestEachInputAloneGetsTheSameGradient(t *testing.T) {
	d, random := newDevice(t), seeded(1)
	for _, c := range tensortest.Cases(random) {
		inputs := c.Inputs(random)
		gradient := func(of int, alone bool) (grad []float64) {
			scoped(t, d, func() {
				in := make([]*T, len(inputs))
				for i, values := range inputs {
					if in[i] = tensor.FromSlice(d, values).Reshape(c.Shapes[i]...); i == of || !alone {
						in[i] = in[i].Variable()
					}
				}
				c.Op(in).Sin().Sum().Backward()
				grad = in[of].Grad().Float64s()
			})
			return grad
		}
		for input := range inputs {
			if err := tensortest.Compare(gradient(input, true), gradient(input, false), 0); err != nil {
				t.Errorf("%s, input %d: %v", c.Name, input, err)
			}
		}
	}
}

func TestKinksFollowPyTorch(t *testing.T) {
	d := newDevice(t)
	for _, c := range []struct {
		name string
		op   func(x *T) *T
		want []float64
	}{
		{"Max", func(x *T) *T { return x.Max() }, []float64{0, 0, 0.5, 0.5}},
		{"Min", func(x *T) *T { return x.Reshape(2, 2).Min(1) }, []float64{1, 0, 0.5, 0.5}},
		{"Maximum", func(x *T) *T { return x.Maximum(floats(d, 0)) }, []float64{0, 0.5, 1, 1}},
		{"Minimum", func(x *T) *T { return floats(d, 0).Minimum(x) }, []float64{1, 0.5, 0, 0}},
		{"Clamp", func(x *T) *T { return x.Clamp(0, 2) }, []float64{0, 1, 1, 1}},
		{"ReLU", (*T).ReLU, []float64{0, 0, 1, 1}},
		{"Abs", (*T).Abs, []float64{-1, 0, 1, 1}},
	} {
		x := floats(d, -1, 0, 2, 2).Variable()
		c.op(x).Sum().Backward()
		expect(t, c.name, x.Grad(), []int{4}, c.want...)
	}
}

func TestSixteenBitWeightsUnderF32Inputs(t *testing.T) {
	d := newDevice(t)
	for _, dtype := range []tensor.DType{tensor.BF16, tensor.F16} {
		for name, op := range map[string]func(x, w *T) *T{
			"Linear":  (*T).Linear,
			"MatMul":  func(x, w *T) *T { return x.MatMul(w.Transpose(0, 1).Unsqueeze(0)) },
			"RMSNorm": func(x, w *T) *T { return x.RMSNorm(w.Narrow(0, 1, 1).Squeeze(0), 1e-6) },
		} {
			gradients := func(op func(x, w *T) *T) []float64 {
				x, w := d.Normal(seeded(1), tensor.F32, 2, 3, 5).Variable(), d.Normal(seeded(2), dtype, 4, 5).Variable()
				op(x, w).Sin().Sum().Backward()
				return append(x.Grad().Float64s(), w.Grad().Float64s()...)
			}
			want := gradients(func(x, w *T) *T { return op(x, w.Cast(tensor.F32)) })
			if err := tensortest.Compare(gradients(op), want, 1e-5); err != nil {
				t.Errorf("%s with %v: %v", name, dtype, err)
			}
		}
	}
}

func TestKLIgnoresAMaskedClass(t *testing.T) {
	d := newDevice(t)
	measure := func(p *T, classes int) []float64 {
		p = p.Variable()
		kl := p.KL(floats(d, 0.5, -1, float32(math.Inf(-1))).Narrow(0, 0, classes))
		kl.Backward()
		return append(p.Grad().Pad(0, 0, 3-classes).Float64s(), kl.Item())
	}
	if err := tensortest.Compare(measure(floats(d, 1, 2, float32(math.Inf(-1))), 3), measure(floats(d, 1, 2), 2),
		1e-6); err != nil {
		t.Error(err)
	}
}
