package round

import (
	"context"
	"slices"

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

// slab is the outputs in each of the weight's slabs but the last.
func (w Weight) slab() int {
	if w.Fisher.isUsable() {
		return fisherSlab(w.Outputs)
	}
	return min(w.Outputs, slabOutputs(w.Inputs))
}

// each is tensor.Map until ctx ends. Like a tensor op, it then panics with an error that Device.Scope returns.
func each[T any](ctx context.Context, dev *tensor.Device, count, taskBytes int, body func(i int) T) []T {
	return tensor.Map(dev, count, taskBytes, func(i int) T {
		if err := ctx.Err(); err != nil {
			panic(&tensor.Error{Op: "Quantize", Err: err})
		}
		return body(i)
	})
}

// mapSlabs calls visit with the first output and the rows of each slab.
func mapSlabs[T any](ctx context.Context, dev *tensor.Device, w Weight, visit func(int, *tensor.Tensor) T) []T {
	size := w.slab()
	return each(ctx, dev, (w.Outputs+size-1)/size, slabBytes(w.Inputs, size), func(i int) T {
		return visit(i*size, w.Rows(i*size, min(size, w.Outputs-i*size)))
	})
}

// sample returns about count outputs, in short runs spread over the weight, transposed.
func (w Weight) sample(dev *tensor.Device, count int) *tensor.Tensor {
	const run = 16
	if count >= w.Outputs {
		return w.Rows(0, w.Outputs).Transpose(0, 1).Copy()
	}
	runs := tensor.Map(dev, count/run, 0, func(i int) *tensor.Tensor {
		return w.Rows(i*(w.Outputs-run)/(count/run-1), run).Keep()
	})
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
	err = dev.Scope(func() error {
		largest = slices.Max(mapSlabs(ctx, dev, w, func(_ int, rows *tensor.Tensor) float64 { return largestOf(rows) }))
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
// heldOut is that of the weight's Input.
func (w Weight) Compare(
	ctx context.Context, dev *tensor.Device, stored Weight, scales []float32, heldOut *tensor.Tensor,
) (total Difference, err error) {
	err = dev.Scope(func() error {
		measure := w.meter(heldOut)
		slabs := mapSlabs(ctx, dev, w, func(first int, source *tensor.Tensor) (d Difference) {
			rows := stored.Rows(first, source.Dim(0))
			if scales != nil {
				rows = rows.Div(tensor.FromSlice(dev, scales))
			}
			if w.Divisors != nil {
				rows = rows.Mul(w.divisors(dev, first, source.Dim(0)).Unsqueeze(1))
			}
			errors := source.Sub(rows)
			dev.Together(
				func() { d.Output = measure(first, errors.Transpose(0, 1)) },
				func() { d.SumSquares = sumOfSquares(errors) },
				func() { d.SourceSumSquares = sumOfSquares(source) },
				func() { d.Max = largestOf(errors) })
			return d
		})
		for _, d := range slabs {
			total.Output += d.Output
			total.SumSquares += d.SumSquares
			total.SourceSumSquares += d.SourceSumSquares
			total.Max = max(total.Max, d.Max)
		}
		return nil
	})
	return total, err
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

// slabBytes is roughly the most bytes that rounding a slab holds.
func slabBytes(inputs, outputs int) int {
	const copies = 12
	return copies * tensor.F32.Size() * inputs * outputs
}

// WorkingMemory is roughly the most bytes that rounding a weight holds, beside its Input.
func WorkingMemory(inputs, outputs int, withGradients bool) int64 {
	slab := slabOutputs(inputs)
	if withGradients {
		slab = max(slab, maxFisherOutputs)
	}
	return int64(slabBytes(inputs, min(slab, outputs)))
}
