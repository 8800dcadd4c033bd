package round

import (
	"cmp"
	"context"

	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// Weight is a linear layer's matrix, which is read some outputs at a time.
type Weight struct {
	Outputs, Inputs int
	// GroupSize, unless it is 0, replaces that of the task's Format. Scales are still chosen for the task's.
	GroupSize int
	// Rows returns the F32 [count, Inputs] of the outputs from first on.
	Rows func(first, count int) *tensor.Tensor
	// Divisors, if the layer produces a scaled input, hold that input's scales, one for each output.
	Divisors []float32
	// KeepUnrounded asks for Codes.Unrounded.
	KeepUnrounded bool
	// Fisher is nil unless gradients were gathered.
	Fisher *Fisher
}

// SlabElements is about the most elements of a weight that are rounded at once.
const SlabElements = 8 << 20

// slabOutputs is the outputs in a slab. Too few would leave a GPU idle while it goes through the inputs.
func slabOutputs(inputs int) int {
	const least, multiple = 1024, 64
	return max(least, SlabElements/inputs/multiple*multiple)
}

// eachSlab calls visit with the first output and the rows of each slab, in a scope of its own.
func (w Weight) eachSlab(ctx context.Context, dev *tensor.Device, visit func(int, *tensor.Tensor) error) (err error) {
	size := slabOutputs(w.Inputs)
	if w.Fisher.isUsable() {
		size = fisherSlab(w.Outputs)
	}
	for first := 0; first < w.Outputs && err == nil; first += size {
		err = dev.Scope(func() error { return visit(first, w.Rows(first, min(size, w.Outputs-first))) })
		err = cmp.Or(err, ctx.Err())
	}
	return err
}

// sample returns about count outputs, in short runs spread over the weight, transposed.
func (w Weight) sample(count int) *tensor.Tensor {
	const run = 16
	if count >= w.Outputs {
		return w.Rows(0, w.Outputs).Transpose(0, 1).Copy()
	}
	runs := make([]*tensor.Tensor, count/run)
	for i := range runs {
		runs[i] = w.Rows(i*(w.Outputs-run)/(len(runs)-1), run)
	}
	return tensor.Cat(0, runs...).Transpose(0, 1).Copy()
}

func (w Weight) divisors(dev *tensor.Device, first, count int) *tensor.Tensor {
	if w.Divisors == nil {
		return nil
	}
	return tensor.FromSlice(dev, w.Divisors[first:first+count])
}

// Largest is the greatest magnitude in the weight, or NaN if it holds one.
func (w Weight) Largest(ctx context.Context, dev *tensor.Device) (largest float64, err error) {
	err = w.eachSlab(ctx, dev, func(_ int, rows *tensor.Tensor) error {
		largest = max(largest, largestOf(rows))
		return nil
	})
	return largest, err
}

// Difference is how a stored weight, with its folding undone, differs from its source.
type Difference struct {
	// Output is the sum of squares of the difference in the outputs on held-out tokens.
	Output float64
	// Error is over the elements.
	quant.Error
}

// Compare measures stored against w, whose columns were multiplied by scales unless those are nil.
func (w Weight) Compare(
	ctx context.Context, dev *tensor.Device, stored Weight, scales []float32, heldOut HeldOut,
) (d Difference, err error) {
	err = dev.Scope(func() error {
		measure := w.meter(dev, heldOut)
		return w.eachSlab(ctx, dev, func(first int, source *tensor.Tensor) error {
			rows := stored.Rows(first, source.Dim(0))
			if scales != nil {
				rows = rows.Div(tensor.FromSlice(dev, scales))
			}
			if w.Divisors != nil {
				rows = rows.Mul(w.divisors(dev, first, source.Dim(0)).Unsqueeze(1))
			}
			errors := source.Sub(rows)
			d.Output += measure(first, errors.Transpose(0, 1))
			d.SumSquares += sumOfSquares(errors)
			d.SourceSumSquares += sumOfSquares(source)
			d.Max = max(d.Max, largestOf(errors))
			return nil
		})
	})
	return d, err
}

// Folded returns the whole weight with its rows divided, and its columns multiplied by scales unless those are nil.
func (w Weight) Folded(dev *tensor.Device, scales []float32) *tensor.Tensor {
	rows := w.Rows(0, w.Outputs)
	if scales != nil {
		rows = rows.Mul(tensor.FromSlice(dev, scales))
	}
	if w.Divisors != nil {
		rows = rows.Div(w.divisors(dev, 0, w.Outputs).Unsqueeze(1))
	}
	return rows
}

// WorkingMemory is roughly the most bytes that rounding a weight of so many inputs holds, beside its Input.
func WorkingMemory(inputs int, withGradients bool) int64 {
	const slabs = 12
	outputs := slabOutputs(inputs)
	if withGradients {
		outputs = max(outputs, maxFisherOutputs)
	}
	return slabs * 4 * int64(inputs) * int64(outputs)
}
