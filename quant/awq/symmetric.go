package awq

import "github.com/requant-project/requant/tensor"

const (
	// symmetricZero is the zero point of a format that stores none. It leaves eight steps below zero and seven above.
	symmetricZero = 8
	// A symmetric range spans its longer side twice, so it gains more from narrowing than one that can shift.
	symmetricShrinks, symmetricShrinkBy = 16, 0.025
)

// newSymmetricGrid is newGrid with the zero point fixed.
func newSymmetricGrid(format Format, fold folding, w, importance *tensor.Tensor) *evenGrid {
	g, dev := &evenGrid{Format: format, folding: fold}, w.Device()
	groups := g.grouped(w)
	span := groups.Max(1).DivScalar(tensor.GridTop-symmetricZero).Maximum(groups.Min(1).DivScalar(-symmetricZero)).Reshape(1, -1, w.Dim(1))
	step := g.storable(span)
	if importance != nil {
		shrinks := make([]float32, symmetricShrinks)
		for i := range shrinks {
			shrinks[i] = 1 - symmetricShrinkBy*float32(i)
		}
		step = g.storable(span.Mul(tensor.FromSlice(dev, shrinks, len(shrinks), 1, 1)))
		errors := g.errorsOf(groups, importance, step, dev.Full(tensor.F32, symmetricZero, step.Shape()...))
		step = step.Gather(0, errors.ArgMin(0).Reshape(span.Shape()...))
	}
	g.step = step.Squeeze(0)
	g.zero = dev.Full(tensor.F32, symmetricZero, g.step.Shape()...)
	return g
}
