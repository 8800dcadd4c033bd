package awq

import (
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

// The range search tries steps from the plain one down, in so many even parts of it.
var (
	shrinkCount = int(Knob("SHRINKS", 12))
	shrinkBy    = Knob("SHRINKBY", 0.02)
)

// newGrid spans each group's range, widened to hold zero. Given the importance of each input
// channel, it also tries narrower ranges, and takes the one with the least weighted error.
func newGrid(format Format, fold folding, w, importance *tensor.Tensor) *evenGrid {
	if format.Symmetric {
		return newSymmetricGrid(format, fold, w, importance)
	}
	g, dev := &evenGrid{Format: format, folding: fold}, w.Device()
	groups, origin := g.grouped(w), dev.Zeros(tensor.F32)
	low := groups.Min(1).Reshape(1, -1, w.Dim(1)).Minimum(origin)
	high := groups.Max(1).Reshape(1, -1, w.Dim(1)).Maximum(origin)
	span := high.DivScalar(tensor.GridTop).Sub(low.DivScalar(tensor.GridTop))
	step := g.storable(span)
	zero := low.Div(step).Neg().Round().Clamp(0, tensor.GridTop)
	if importance != nil {
		shrinks := make([]float32, shrinkCount)
		for i := range shrinks {
			shrinks[i] = float32(Knob("SHRINK0", 1) - shrinkBy*float64(i))
		}
		narrower := g.storable(span.Mul(tensor.FromSlice(dev, shrinks, shrinkCount, 1, 1)))
		// Each step is tried with the two zeros that come nearest to centring the range.
		below := low.Add(high).Div(narrower).Affine(-0.5, (tensor.GridTop-1)/2).Round().Clamp(0, tensor.GridTop-1)
		step, zero = tensor.Cat(0, step, narrower, narrower), tensor.Cat(0, zero, below, below.AddScalar(1))
		best := g.errorsOf(groups, importance, step, zero).ArgMin(0).Reshape(low.Shape()...)
		step, zero = step.Gather(0, best), zero.Gather(0, best)
	}
	g.step, g.zero = step.Squeeze(0), zero.Squeeze(0)
	return g
}

// errorsOf weighs the errors of grouped weights on candidate grids.
func (g *evenGrid) errorsOf(groups, importance, step, zero *tensor.Tensor) *tensor.Tensor {
	importance = importance.Unsqueeze(1)
	if g.scales != nil {
		importance = importance.Div(g.scales.Mul(g.scales))
	}
	return groups.GridErrors(importance.Reshape(-1, g.GroupSize), step, zero)
}

// levels returns the number of steps from zero to the point nearest to each element, grouped.
func (g *evenGrid) levels(w *tensor.Tensor) *tensor.Tensor {
	zero := g.zero.Unsqueeze(1)
	return chain(g.grouped(w).Div(g.step.Unsqueeze(1)), (*tensor.Tensor).Round,
		func(t *tensor.Tensor) *tensor.Tensor { return t.Maximum(zero.Neg()) },
		func(t *tensor.Tensor) *tensor.Tensor { return t.Minimum(zero.Affine(-1, tensor.GridTop)) })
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
	for _, code := range codes.Transpose(0, 1).Float32s() {
		dst = append(dst, byte(code))
	}
	return dst
}
