package model

import (
	"fmt"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/storage/paging"
	"github.com/requant-project/requant/tensor"
)

var errHeadless = fmt.Errorf("%w the logits of a model without a head", ErrUnsupported)

// WithHead loads the final norm and the head for the length of a visit, which runs in a scope of its own.
func (s *Stored) WithHead(visit func(*Head) error) error {
	if s.Headless {
		return errHeadless
	}
	loaded := &loadedWeights{model: s}
	defer loaded.free()
	head := &Head{Norm: s.NewFinalNorm(loaded), Output: s.NewOutput(loaded.Matrix(s.Head()))}
	if loaded.err != nil {
		return loaded.err
	}
	return s.Device.Scope(func() error { return visit(head) })
}

// WithFinalNorm is WithHead for the final norm alone, which every model has.
func (s *Stored) WithFinalNorm(visit func(Layer) error) error {
	loaded := &loadedWeights{model: s}
	defer loaded.free()
	norm := s.NewFinalNorm(loaded)
	if loaded.err != nil {
		return loaded.err
	}
	return s.Device.Scope(func() error { return visit(norm) })
}

// SlicedHead is a head that holds only a range of the vocabulary at a time.
type SlicedHead struct {
	Norm Layer

	model  *Stored
	weight *codec.Weight
	// decode is nil for a weight that a device can borrow as it is stored.
	decode func(dst []float32, first int)
	span   []byte
	rows   *tensor.Tensor
}

// WithSlicedHead is WithHead for a caller that needs no whole row of logits.
func (s *Stored) WithSlicedHead(visit func(*SlicedHead) error) error {
	if s.Headless {
		return errHeadless
	}
	loaded := &loadedWeights{model: s}
	defer loaded.free()
	head := &SlicedHead{Norm: s.NewFinalNorm(loaded), model: s, weight: loaded.take(s.Head())}
	defer head.release()
	if loaded.err == nil && (head.weight.IsPacked() || head.weight.DType == tensor.F64) {
		head.decode, loaded.err = decoderOf(head.weight)
	}
	if loaded.err != nil {
		return loaded.err
	}
	return s.Device.Scope(func() error { return visit(head) })
}

// Slice returns the projection of normalized states onto count ids, from first on. It lasts
// until the next call or the end of the current scope.
func (h *SlicedHead) Slice(first, count int) Layer {
	h.release()
	dev, width, dtype := h.model.Device, h.model.Hidden, h.weight.DType
	if h.decode == nil {
		h.span = h.weight.Span(first*width, count*width)
		paging.Prefetch(h.span)
		h.rows = dev.Borrow(h.span, dtype, count, width)
		return h.model.NewOutput(parts.Dense(h.rows))
	}
	values := make([]float32, count*width)
	h.decode(values, first*width)
	if h.rows = tensor.FromSlice(dev, values, count, width); dtype != tensor.F64 {
		defer h.rows.Free()
		h.rows = h.rows.Cast(dtype) // which rounds nothing, and allows the products of that type
	}
	return h.model.NewOutput(parts.Dense(h.rows))
}

func (h *SlicedHead) release() {
	h.rows.Free()
	paging.Release(h.span)
}
