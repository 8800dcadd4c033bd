package model

import (
	"fmt"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/storage/paging"
	"github.com/requant-project/requant/tensor"
)

var errHeadless = fmt.Errorf("%w the logits of a model without a head", ErrUnsupported)

// A tied head is the embedding table. Beyond mostWholeIDs rows, as in Gemma, that is several blocks' worth,
// and so it is read idsPerSlice rows at a time.
const mostWholeIDs, idsPerSlice = 200_000, 1 << 13

// WithHead loads the final norm and the head for the length of a visit, which runs in a scope of its own.
func (s *Stored) WithHead(visit func(*Head) error) error {
	if s.TiedEmbeddings && s.Vocabulary > mostWholeIDs {
		return s.WithSlicedHead(func(head *SlicedHead) error {
			return visit(&Head{Norm: head.Norm, Output: s.NewOutput(LayerFunc(head.multiply))})
		})
	}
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
	head := &SlicedHead{Norm: s.NewFinalNorm(loaded), model: s, weight: loaded.take(s.Head().Name)}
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
	return h.model.NewOutput(parts.Dense(h.load(first, count)))
}

// multiply is the product with the whole head. No slice is on the tape: the backward pass reads each again.
func (h *SlicedHead) multiply(x *tensor.Tensor) *tensor.Tensor {
	return tensor.Apply("head", []*tensor.Tensor{x}, func(*tensor.Tape) (*tensor.Tensor, tensor.Rule) {
		defer h.release()
		var logits []*tensor.Tensor
		for _, rows := range h.slices {
			logits = append(logits, x.Linear(rows))
		}
		return tensor.Cat(-1, logits...), h.backward
	})
}

func (h *SlicedHead) backward(logitGrad *tensor.Tensor) []*tensor.Tensor {
	defer h.release()
	var sum *tensor.Tensor
	for first, rows := range h.slices {
		share := logitGrad.Narrow(-1, first, rows.Dim(0)).MatMul(rows)
		if sum == nil {
			sum = share
			continue
		}
		before := sum
		sum = before.Add(share)
		before.Free()
		share.Free()
	}
	return []*tensor.Tensor{sum}
}

// slices loads the head's rows in turn, and yields them with the first one's id.
func (h *SlicedHead) slices(yield func(first int, rows *tensor.Tensor) bool) {
	for first := 0; first < h.model.Vocabulary; first += idsPerSlice {
		if !yield(first, h.load(first, min(idsPerSlice, h.model.Vocabulary-first))) {
			return
		}
	}
}

// load replaces the rows that the head holds.
func (h *SlicedHead) load(first, count int) *tensor.Tensor {
	h.release()
	dev, width, dtype := h.model.Device, h.model.Hidden, h.weight.DType
	if h.decode == nil {
		h.span = h.weight.Span(first*width, count*width)
		paging.Prefetch(h.span)
		h.rows = dev.Borrow(h.span, dtype, count, width)
		return h.rows
	}
	values := make([]float32, count*width)
	h.decode(values, first*width)
	if h.rows = tensor.FromSlice(dev, values, count, width); dtype != tensor.F64 {
		defer h.rows.Free()
		h.rows = h.rows.Cast(dtype) // which rounds nothing, and allows the products of that type
	}
	return h.rows
}

func (h *SlicedHead) release() {
	h.rows.Free()
	paging.Release(h.span)
	h.span = nil
}
