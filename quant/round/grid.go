package round

import "github.com/requant-project/requant/tensor"

// folding is what a slab of a weight is multiplied by before it is stored. Either part may be nil.
type folding struct {
	// scales [inputs, 1] multiply it, and divisors [outputs] divide it.
	scales, divisors *tensor.Tensor
}

// grid gives each group of each output sixteen points, zero among them.
// Its methods take and give weights as the source has them, unfolded.
type grid struct {
	Format
	folding
	// step and zero are [groups, outputs]. The step is the stored one times its divisor.
	step, zero *tensor.Tensor
}

// grouped returns a transposed weight with its scales applied, as [groups, GroupSize, outputs].
func (g *grid) grouped(w *tensor.Tensor) *tensor.Tensor {
	if g.scales != nil {
		w = w.Mul(g.scales)
		defer w.Free()
	}
	return w.Reshape(-1, g.GroupSize, w.Dim(1))
}

// stored returns the nearest steps that can be stored.
func (g *grid) stored(step *tensor.Tensor) *tensor.Tensor {
	if g.divisors != nil {
		step = step.Div(g.divisors)
	}
	return g.RoundSteps(step)
}

// storable is stored with the divisors undone.
func (g *grid) storable(step *tensor.Tensor) *tensor.Tensor {
	if step = g.stored(step); g.divisors != nil {
		return step.Mul(g.divisors)
	}
	return step
}

const (
	// middleCode is the zero of a symmetric grid.
	middleCode = (tensor.GridTop + 1) / 2
	// The range search tries shrinkCount steps. They start at the plain one, and fall by shrinkBy of it each time.
	shrinkCount = 16
	shrinkBy    = 0.0125
)

// newGrid spans each group's range, widened to hold zero. Given an importance, as errorsOf
// takes it, it also tries narrower ranges, and takes the one with the least error.
func newGrid(format Format, fold folding, w, importance *tensor.Tensor) *grid {
	g, dev := &grid{Format: format, folding: fold}, w.Device()
	groups, origin := g.grouped(w), dev.Zeros(tensor.F32)
	defer groups.Free()
	low := groups.Min(1).Reshape(1, -1, w.Dim(1)).Minimum(origin)
	high := groups.Max(1).Reshape(1, -1, w.Dim(1)).Maximum(origin)
	step, zero := g.spanning(low, high)
	if importance != nil {
		step, zero = g.withNarrower(low, high, step, zero)
		best := g.errorsOf(groups, importance, step, zero).ArgMin(0).Reshape(low.Shape()...)
		step, zero = step.Gather(0, best), zero.Gather(0, best)
	}
	g.step, g.zero = step.Squeeze(0), zero.Squeeze(0)
	return g
}

// spanning returns the grids of plain rounding.
func (g *grid) spanning(low, high *tensor.Tensor) (step, zero *tensor.Tensor) {
	if g.Levels != nil {
		step = g.storable(low.Neg().Maximum(high))
		return step, step.Affine(0, 0)
	}
	if g.Symmetric {
		step = g.storable(low.DivScalar(-middleCode).Maximum(high.DivScalar(tensor.GridTop - middleCode)))
		return step, step.Affine(0, middleCode)
	}
	step = g.storable(high.Sub(low).DivScalar(tensor.GridTop))
	return step, low.Div(step).Neg().Round().Clamp(0, tensor.GridTop)
}

// withNarrower stacks the plain grids with candidates for the range search. Each step of an asymmetric
// grid comes twice, with the two zeros that come nearest to centring the range.
func (g *grid) withNarrower(low, high, step, zero *tensor.Tensor) (steps, zeros *tensor.Tensor) {
	if g.Levels != nil {
		// A codebook's outer levels lie far apart, so a wider range may suit the largest weights better too.
		others := g.scaled(step, 1.2, 0.015, 32)
		return tensor.Cat(0, step, others), tensor.Cat(0, zero, others.Affine(0, 0))
	}
	if g.Symmetric { // it spans its longer side twice, and so gains more from narrowing
		others := g.scaled(step, 1, shrinkBy, 2*shrinkCount)
		return tensor.Cat(0, step, others), tensor.Cat(0, zero, others.Affine(0, middleCode))
	}
	others := g.scaled(step, 1, shrinkBy, shrinkCount)
	below := centringZero(low, high, others)
	return tensor.Cat(0, step, others, others), tensor.Cat(0, zero, below, below.AddScalar(1))
}

// scaled returns count candidates: the plain steps times most, most - less, most - 2*less, and so on.
func (g *grid) scaled(plain *tensor.Tensor, most, less float32, count int) *tensor.Tensor {
	factors := make([]float32, count)
	for i := range factors {
		factors[i] = most - float32(less*float32(i))
	}
	return g.storable(plain.Mul(tensor.FromSlice(plain.Device(), factors, count, 1, 1)))
}

// errorsOf weighs the errors of grouped weights on candidate grids. importance is either [inputs],
// or the groups' own blocks of H, as [groups, GroupSize, GroupSize].
func (g *grid) errorsOf(groups, importance, step, zero *tensor.Tensor) *tensor.Tensor {
	if importance.Rank() > 1 {
		return g.blockErrors(groups, importance, step, zero)
	}
	importance = importance.Unsqueeze(1)
	if g.scales != nil {
		importance = importance.Div(g.scales.Mul(g.scales))
	}
	return groups.GridErrors(importance.Reshape(-1, g.GroupSize), step, zero, g.Levels)
}

// blockErrors gives the error of each group's share of an output, which is what the AWQ paper clips by.
func (g *grid) blockErrors(groups, blocks, steps, zeros *tensor.Tensor) *tensor.Tensor {
	if g.scales != nil {
		scales := g.scales.Reshape(-1, g.GroupSize, 1)
		blocks = blocks.Div(scales).Div(scales.Transpose(1, 2))
	}
	costs := make([]*tensor.Tensor, steps.Dim(0))
	for i := range costs {
		step, zero := steps.Narrow(0, i, 1).Transpose(0, 1), zeros.Narrow(0, i, 1).Transpose(0, 1)
		errors := chain(g.fromZero(groups.Div(step), zero), step.Mul, groups.Sub)
		products := chain(blocks.MatMul(errors), errors.Mul)
		costs[i] = products.Sum(1).Reshape(1, -1, groups.Dim(2))
		products.Free()
		errors.Free()
	}
	return tensor.Cat(0, costs...)
}

func (g *grid) snap(t *tensor.Tensor) *tensor.Tensor { return t.Snap(g.Levels) }

// fromZero takes weights in steps, which it frees, to the number of steps from zero to their nearest points.
func (g *grid) fromZero(inSteps, zero *tensor.Tensor) *tensor.Tensor {
	if g.Levels != nil {
		return chain(inSteps, g.snap)
	}
	return chain(inSteps, (*tensor.Tensor).Round, zero.Neg().Maximum, zero.Affine(-1, tensor.GridTop).Minimum)
}

// chain applies ops in turn and frees what each was given, so that a slab is held only twice.
func chain(t *tensor.Tensor, ops ...func(*tensor.Tensor) *tensor.Tensor) *tensor.Tensor {
	for _, op := range ops {
		next := op(t)
		t.Free()
		t = next
	}
	return t
}

// nearestErrors returns w less the nearest points.
func (g *grid) nearestErrors(w *tensor.Tensor) *tensor.Tensor {
	groups := g.grouped(w)
	defer groups.Free()
	step := g.step.Unsqueeze(1)
	return chain(g.fromZero(groups.Div(step), g.zero.Unsqueeze(1)), step.Mul, func(t *tensor.Tensor) *tensor.Tensor {
		if t = t.Reshape(w.Shape()...); g.scales != nil {
			t = t.Div(g.scales)
		}
		return w.Sub(t)
	})
}

// ofChannels returns the step and the zero of each element in some input channels, as [channels, outputs].
func (g *grid) ofChannels(channels *tensor.Tensor) (step, zero *tensor.Tensor) {
	groups := channels.Cast(tensor.F32).DivScalar(float64(g.GroupSize)).Cast(tensor.I32)
	step = g.step.IndexSelect(0, groups)
	if g.scales != nil {
		defer step.Free()
		step = step.Div(g.scales.IndexSelect(0, channels))
	}
	return step, g.zero.IndexSelect(0, groups)
}

// inSteps takes a transposed weight to its place among the levels.
func (g *grid) inSteps(w *tensor.Tensor) *tensor.Tensor {
	groups := g.grouped(w)
	defer groups.Free()
	return chain(groups.Div(g.step.Unsqueeze(1)), g.zero.Unsqueeze(1).Add).Reshape(w.Shape()...)
}

// byRows reads a transposed matrix as the source has it.
func byRows(transposed *tensor.Tensor) []float32 { return transposed.Transpose(0, 1).Float32s() }
