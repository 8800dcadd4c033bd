package model

import (
	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/tensor"
)

var errHeadless = unsupported("the logits of a model without a head")

// Head turns the last block's hidden states into logits.
type Head struct {
	Norm, Output Layer
}

// NewHead builds the final norm and the projection onto the vocabulary.
func (c *Config) NewHead(weights Weights) *Head {
	return &Head{Norm: c.finalNorm(weights), Output: weights.Matrix(Parameter{HeadName, []int{c.Vocabulary, c.Hidden}})}
}

func (c *Config) finalNorm(weights Weights) Layer {
	b := &builder{Config: c, weights: weights}
	return b.norm(Parameter{c.name(FinalNormName), []int{c.Hidden}}, c.NormEpsilon)
}

// Forward maps [..., hidden] to [..., vocabulary].
func (h *Head) Forward(x *tensor.Tensor) *tensor.Tensor {
	return h.Output.Forward(h.Norm.Forward(x))
}

// WithHead lends the final norm and the head for the length of a visit, which runs in a scope of its own.
func (s *Stored) WithHead(visit func(*Head) error) error {
	if s.Headless {
		return errHeadless
	}
	lent := &loan{model: s}
	defer lent.end()
	head := s.NewHead(lent)
	if lent.err != nil {
		return lent.err
	}
	return s.Device.Scope(func() error { return visit(head) })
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
	lent := &loan{model: s}
	defer lent.end()
	head := &SlicedHead{Norm: s.finalNorm(lent), model: s, weight: lent.take(Parameter{Name: HeadName})}
	defer head.release()
	if lent.err == nil && (head.weight.IsPacked() || head.weight.DType == tensor.F64) {
		head.decode, lent.err = decoderOf(head.weight)
	}
	if lent.err != nil {
		return lent.err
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
		safetensors.Prefetch(h.span)
		h.rows = dev.Borrow(h.span, dtype, count, width)
		return dense(h.rows)
	}
	values := make([]float32, count*width)
	h.decode(values, first*width)
	if h.rows = tensor.FromSlice(dev, values, count, width); dtype != tensor.F64 {
		defer h.rows.Free()
		h.rows = h.rows.Cast(dtype) // which rounds nothing, and allows the products of that type
	}
	return dense(h.rows)
}

func (h *SlicedHead) release() {
	h.rows.Free()
	safetensors.Release(h.span)
}
