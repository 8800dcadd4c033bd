package awq

import (
	"slices"

	"github.com/requant-project/requant/tensor"
)

// Format is how the results are stored.
type Format struct {
	GroupSize int
	// DType is that of the steps.
	DType tensor.DType
	// Symmetric fixes every zero point at the middle code.
	Symmetric bool
}

// folding is what a slab of a weight is multiplied by before it is stored. Either part may be nil.
type folding struct {
	// scales [inputs, 1] multiply it, and divisors [outputs] divide it.
	scales, divisors *tensor.Tensor
}

// evenGrid gives each group of each output sixteen evenly spaced points, zero among them.
// Its methods take and give weights as the source has them, unfolded.
type evenGrid struct {
	Format
	folding
	// step and zero are [groups, outputs]. The step is the stored one times its divisor.
	step, zero *tensor.Tensor
}

// grouped returns a transposed weight with its scales applied, as [groups, GroupSize, outputs].
func (g *evenGrid) grouped(w *tensor.Tensor) *tensor.Tensor {
	if g.scales != nil {
		w = w.Mul(g.scales)
		defer w.Free()
	}
	return w.Reshape(-1, g.GroupSize, w.Dim(1))
}

// stored returns the nearest steps that can be stored.
func (g *evenGrid) stored(step *tensor.Tensor) *tensor.Tensor {
	least := tiny
	if g.DType == tensor.F16 {
		least = 0x1p-24
	}
	if g.divisors != nil {
		step = step.Div(g.divisors)
	}
	return step.Maximum(step.Device().Full(tensor.F32, least)).Cast(g.DType).Cast(tensor.F32)
}

// storable is stored with the divisors undone.
func (g *evenGrid) storable(step *tensor.Tensor) *tensor.Tensor {
	if step = g.stored(step); g.divisors != nil {
		return step.Mul(g.divisors)
	}
	return step
}

const (
	// middleCode is the zero of a symmetric grid.
	middleCode = (tensor.GridTop + 1) / 2
	// The range search tries so many steps, from the plain one down, each shrinkBy of it less than the last.
	shrinkCount = 16
	shrinkBy    = 0.0125
)

// newGrid spans each group's range, widened to hold zero. Given what errors cost, as errorsOf
// takes it, it also tries narrower ranges, and takes the one that costs least.
func newGrid(format Format, fold folding, w, importance *tensor.Tensor) *evenGrid {
	g, dev := &evenGrid{Format: format, folding: fold}, w.Device()
	groups, origin := g.grouped(w), dev.Zeros(tensor.F32)
	defer groups.Free()
	low := groups.Min(1).Reshape(1, -1, w.Dim(1)).Minimum(origin)
	high := groups.Max(1).Reshape(1, -1, w.Dim(1)).Maximum(origin)
	step, zero := g.spanning(low, high)
	if importance != nil {
		steps, zeros := g.narrowed(low, high, step)
		step, zero = tensor.Cat(0, append([]*tensor.Tensor{step}, steps...)...), tensor.Cat(0, append([]*tensor.Tensor{zero}, zeros...)...)
		best := g.errorsOf(groups, importance, step, zero).ArgMin(0).Reshape(low.Shape()...)
		step, zero = step.Gather(0, best), zero.Gather(0, best)
	}
	g.step, g.zero = step.Squeeze(0), zero.Squeeze(0)
	return g
}

// spanning returns the grids of plain rounding.
func (g *evenGrid) spanning(low, high *tensor.Tensor) (step, zero *tensor.Tensor) {
	if g.Symmetric {
		step = g.storable(low.DivScalar(-middleCode).Maximum(high.DivScalar(tensor.GridTop - middleCode)))
		return step, step.Affine(0, middleCode)
	}
	step = g.storable(high.Sub(low).DivScalar(tensor.GridTop))
	return step, low.Div(step).Neg().Round().Clamp(0, tensor.GridTop)
}

// narrowed returns grids of smaller steps, each with the two zeros that come nearest to centring the range.
func (g *evenGrid) narrowed(low, high, plain *tensor.Tensor) (steps, zeros []*tensor.Tensor) {
	shrinks := make([]float32, shrinkCount)
	if g.Symmetric { // it spans its longer side twice, and so gains more from narrowing
		shrinks = make([]float32, 2*shrinkCount)
	}
	for i := range shrinks {
		shrinks[i] = 1 - shrinkBy*float32(i)
	}
	step := g.storable(plain.Mul(tensor.FromSlice(plain.Device(), shrinks, len(shrinks), 1, 1)))
	if g.Symmetric {
		return []*tensor.Tensor{step}, []*tensor.Tensor{step.Affine(0, middleCode)}
	}
	below := low.Add(high).Div(step).Affine(-0.5, middleCode-1).Round().Clamp(0, tensor.GridTop-1)
	return []*tensor.Tensor{step, step}, []*tensor.Tensor{below, below.AddScalar(1)}
}

// errorsOf weighs the errors of grouped weights on candidate grids. importance is either [inputs],
// or the groups' own blocks of H, as [groups, GroupSize, GroupSize].
func (g *evenGrid) errorsOf(groups, importance, step, zero *tensor.Tensor) *tensor.Tensor {
	if importance.Rank() > 1 {
		return g.blockErrors(groups, importance, step, zero)
	}
	importance = importance.Unsqueeze(1)
	if g.scales != nil {
		importance = importance.Div(g.scales.Mul(g.scales))
	}
	return groups.GridErrors(importance.Reshape(-1, g.GroupSize), step, zero)
}

// blockErrors gives the error of each group's share of an output, which is what the AWQ paper clips by.
func (g *evenGrid) blockErrors(groups, blocks, steps, zeros *tensor.Tensor) *tensor.Tensor {
	if g.scales != nil {
		scales := g.scales.Reshape(-1, g.GroupSize, 1)
		blocks = blocks.Div(scales).Div(scales.Transpose(1, 2))
	}
	costs := make([]*tensor.Tensor, steps.Dim(0))
	for i := range costs {
		step, zero := steps.Narrow(0, i, 1).Transpose(0, 1), zeros.Narrow(0, i, 1).Transpose(0, 1)
		errors := chain(levels(groups.Div(step), zero), step.Mul, groups.Sub)
		costs[i] = chain(blocks.MatMul(errors), errors.Mul, func(t *tensor.Tensor) *tensor.Tensor { return t.Sum(1) }).Reshape(1, -1, groups.Dim(2))
		errors.Free()
	}
	return tensor.Cat(0, costs...)
}

// levels takes weights in steps, which it frees, to the number of steps from zero to their nearest points.
func levels(inSteps, zero *tensor.Tensor) *tensor.Tensor {
	return chain(inSteps, (*tensor.Tensor).Round, zero.Neg().Maximum, zero.Affine(-1, tensor.GridTop).Minimum)
}

// levels is that function for a transposed weight. The result is grouped.
func (g *evenGrid) levels(w *tensor.Tensor) *tensor.Tensor {
	groups := g.grouped(w)
	defer groups.Free()
	return levels(groups.Div(g.step.Unsqueeze(1)), g.zero.Unsqueeze(1))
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
func (g *evenGrid) nearestErrors(w *tensor.Tensor) *tensor.Tensor {
	return chain(g.levels(w), g.step.Unsqueeze(1).Mul, func(t *tensor.Tensor) *tensor.Tensor {
		if t = t.Reshape(w.Shape()...); g.scales != nil {
			t = t.Div(g.scales)
		}
		return w.Sub(t)
	})
}

// RoundPanel implements Grid.
func (g *evenGrid) RoundPanel(channels, w, carried, factor *tensor.Tensor) *tensor.Tensor {
	groups := channels.Cast(tensor.F32).DivScalar(float64(g.GroupSize)).Cast(tensor.I32)
	step := g.step.IndexSelect(0, groups)
	if g.scales != nil {
		step = step.Div(g.scales.IndexSelect(0, channels))
	}
	return w.RoundPanel(carried, factor, step, g.zero.IndexSelect(0, groups))
}

// Codes is a quantized weight, row by row as the source has it.
type Codes struct {
	// Codes has a byte for each element. Steps and Zeros have an entry for each group.
	Codes []byte
	Steps []float32
	Zeros []byte
}

// appendTo adds the outputs of a slab whose elements are points of the grid.
func (g *evenGrid) appendTo(codes *Codes, points *tensor.Tensor) {
	all := chain(g.levels(points), g.zero.Unsqueeze(1).Add).Reshape(points.Shape()...)
	codes.Codes = appendBytes(codes.Codes, all)
	codes.Steps = append(codes.Steps, g.stored(g.step).Transpose(0, 1).Float32s()...)
	codes.Zeros = appendBytes(codes.Zeros, g.zero)
}

// appendBytes appends the transpose of a matrix of codes.
func appendBytes(dst []byte, codes *tensor.Tensor) []byte {
	dst = slices.Grow(dst, codes.Len())
	added := dst[len(dst):][:codes.Len()]
	for i, code := range codes.Transpose(0, 1).Float32s() {
		added[i] = byte(code)
	}
	return dst[:len(dst)+len(added)]
}
