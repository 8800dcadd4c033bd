//go:build cuda

package cuda

import (
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

// The largest errors, as shares of the largest result, that the self-test accepts.
const (
	sumTolerance   = 5e-5 // of F32 sums; TF32 products are several times further off
	flashTolerance = 2e-2 // where the softmax's weights and the result are rounded to 16 bits
)

// check is a small program whose results must be the same on a GPU as on the CPU.
type check struct {
	name      string
	precision tensor.Precision
	tolerance float64
	run       func(in inputs) []*tensor.Tensor
}

// selfTest runs every kind of kernel, and compares it with the CPU's portable code.
func selfTest(b tensor.Backend) error {
	reference := tensor.NewDevice(cpu.New(cpu.Options{Threads: 1, Level: simd.Portable}))
	defer reference.Close()
	gpu := tensor.NewDevice(b) // closing it would close b, and its scopes free all that it holds
	for _, c := range checks() {
		gpu.SetPrecision(c.precision)
		got, err := c.resultsOn(gpu)
		if err != nil {
			return err
		}
		want, err := c.resultsOn(reference)
		if err != nil {
			return err
		}
		for i := range want {
			limit := c.tolerance * float64(max(slices.Max(want[i]), -slices.Min(want[i])))
			if worst := quant.Portable.Compare(want[i], got[i]).Max; !(worst <= limit) {
				return fmt.Errorf("%s is off by %.3g, where %.3g is allowed", c.name, worst, limit)
			}
		}
	}
	return nil
}

func (c check) resultsOn(dev *tensor.Device) (values [][]float32, err error) {
	err = dev.Scope(func() error {
		for _, result := range c.run(inputs{dev, rand.New(rand.NewPCG(1, 2))}) {
			values = append(values, result.Detach().Cast(tensor.F32).Float32s())
		}
		return nil
	})
	return values, err
}

// inputs gives a check the same random tensors on every device.
type inputs struct {
	*tensor.Device
	random *rand.Rand
}

// normal returns F32 values that a dtype holds exactly.
func (in inputs) normal(dtype tensor.DType, shape ...int) *tensor.Tensor {
	values := normalValues(in.random, elements(shape))
	quant.Portable.Round(values, dtype)
	return tensor.FromSlice(in.Device, values, shape...)
}

func (in inputs) floats(shape ...int) *tensor.Tensor { return in.normal(tensor.F32, shape...) }

// eighths are values on which a few sums and products are exact, so that no rounding to a grid can tip over.
func (in inputs) eighths(shape ...int) *tensor.Tensor {
	return in.floats(shape...).MulScalar(8).Round().MulScalar(0.125)
}

// withGradients returns an op's result, and then the gradient of each operand.
func (in inputs) withGradients(op func(x []*tensor.Tensor) *tensor.Tensor, operands ...*tensor.Tensor) []*tensor.Tensor {
	for i := range operands {
		operands[i] = operands[i].Variable()
	}
	result := op(operands)
	results := []*tensor.Tensor{result.Detach()}
	result.BackwardWith(in.floats(result.Shape()...))
	for _, operand := range operands {
		results = append(results, operand.Grad())
	}
	return results
}
