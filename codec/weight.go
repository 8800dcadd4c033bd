package codec

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// Weight is one parameter of a model, however many tensors store it.
type Weight struct {
	Name string
	// Shape is the shape when dense.
	Shape []int
	// DType is the type of a dense weight, or the one that a loader decodes a packed weight to.
	DType tensor.DType
	// Format names the storage: "bf16", "fp8-e4m3", "nf4", "i64".
	Format string
	// Parts are the stored tensors. The first holds the elements.
	Parts []*safetensors.Tensor

	// storage is nil for a weight that is not a float, which can only be copied.
	storage storage
	// interleavedHead is the size of the heads whose rows are stored in Mistral's order, or 0.
	interleavedHead int
	// bySpans leaves it to the caller to keep the first part in memory.
	bySpans bool
}

// storage is what a format knows about one of its weights.
type storage interface {
	decoder(w *Weight) (Decoder, error)
}

// packing is a storage whose weights the tensor library multiplies without expanding them.
type packing interface {
	packed(w *Weight) (tensor.Packed, error)
}

// scattering is a storage whose first part is not simply the elements in row-major order.
type scattering interface {
	span(w *Weight, first, count int) (from, to int)
}

// Decoder gives the values of one weight. It is safe for concurrent use.
type Decoder interface {
	// Decode fills dst with the row-major elements from first on, with no rounding
	// beyond what the format itself prescribes.
	Decode(k quant.Kernels, dst []float32, first int)
	// Check holds decoded, a run from Decode, against the values that it was made from.
	// It returns their difference, and the index of the first that the format cannot excuse,
	// or -1. The run starts on a multiple of RunAlignment. Check may overwrite source.
	Check(k quant.Kernels, source, decoded []float32, first int) (quant.Error, int)
}

// RunAlignment is a multiple of every format's block, so that aligned runs hold whole blocks.
const RunAlignment = 4096

// Elements is the number of parameters.
func (w *Weight) Elements() int {
	return safetensors.Info{Shape: w.Shape}.Elements()
}

// Bytes is the size of all the parts.
func (w *Weight) Bytes() int64 {
	var size int64
	for _, part := range w.Parts {
		size += part.Bytes()
	}
	return size
}

// IsFloat reports whether the weight has a Decoder.
func (w *Weight) IsFloat() bool { return w.storage != nil }

// unboundedBuffer matches the buffers in which models keep infinities: clipping bounds and attention masks.
var unboundedBuffer = regexp.MustCompile(`(^|[._])((min|max)(_val(ue)?)?|mask|mask_value|masked_bias)$`)

// MayBeInfinite reports whether the weight is a buffer in which an infinity is no damage.
func (w *Weight) MayBeInfinite() bool {
	return !w.IsPacked() && !strings.HasSuffix(w.Name, weightSuffix) && unboundedBuffer.MatchString(w.Name)
}

// IsPacked reports whether the weight is quantized.
func (w *Weight) IsPacked() bool {
	_, isPacked := w.storage.(packing)
	return isPacked
}

// Dense returns the mapped elements of a weight that is stored as plain floats of its DType.
func (w *Weight) Dense() ([]byte, bool) {
	if _, isDense := w.storage.(Dense); !isDense {
		return nil, false
	}
	return w.codes(), true
}

// Decoder reads the weight's scales, and refuses any that are not finite.
func (w *Weight) Decoder() (Decoder, error) {
	if !w.IsFloat() {
		return nil, w.Refuse("holds %s, not floats", w.Format)
	}
	return w.storage.decoder(w)
}

// Packed returns a quantized weight as the tensor library takes it, decoding to DType.
func (w *Weight) Packed() (tensor.Packed, error) {
	format, isPacked := w.storage.(packing)
	if !isPacked {
		return nil, fmt.Errorf("%s is %s, not a packed format", w.Name, w.Format)
	}
	return format.packed(w)
}

// Span returns the mapped bytes of the first part that hold count elements from first on.
// It is empty for a weight that is stored transposed or reordered, whose decoder reads all over the part.
func (w *Weight) Span(first, count int) []byte {
	if w.interleavedHead > 0 {
		return nil
	}
	bits := w.CodeBits()
	from, to := first*bits/8, ((first+count)*bits+7)/8
	if format, isScattered := w.storage.(scattering); isScattered && count > 0 {
		from, to = format.span(w, first, count)
	}
	return w.Parts[0].View()[from:to]
}

// codes is the one way to the bytes of the first part. Rows that are stored out of order come as a copy.
func (w *Weight) codes() []byte {
	if w.interleavedHead > 0 {
		return deinterleaved(w.Parts[0].Data(), w.Shape[0], w.interleavedHead)
	}
	if w.bySpans {
		return w.Parts[0].View()
	}
	return w.Parts[0].Data()
}

// SpanDecoder is Decoder for a caller that decodes each run between a Prefetch and a Release
// of its Span. Of a remote weight, only those spans are then fetched, where the format allows.
func (w *Weight) SpanDecoder() (Decoder, error) {
	streamed := *w
	streamed.bySpans = len(w.Span(0, w.Elements())) > 0
	return streamed.Decoder()
}

// IsZero reports whether a small weight, such as a bias, holds floats that are all zero.
func (w *Weight) IsZero() (bool, error) {
	if !w.IsFloat() {
		return false, nil
	}
	defer w.Release()
	decoder, err := w.Decoder()
	if err != nil {
		return false, err
	}
	values := make([]float32, w.Elements())
	decoder.Decode(quant.Fast, values, 0)
	return !slices.ContainsFunc(values, func(value float32) bool { return value != 0 }), nil
}

// Release drops the weight's pages from resident memory. They return when next read.
func (w *Weight) Release() {
	for _, part := range w.Parts {
		part.Release()
	}
}

// Refuse formats an error that names the weight and its file.
func (w *Weight) Refuse(format string, args ...any) error { return refuse(w.Parts[0], format, args...) }

// Position returns the indices of a row-major element.
func (w *Weight) Position(element int) []int {
	position := make([]int, len(w.Shape))
	for axis := len(w.Shape) - 1; axis >= 0; axis-- {
		position[axis], element = element%w.Shape[axis], element/w.Shape[axis]
	}
	return position
}

// CodeBits is the number of bits in which the first part stores an element.
func (w *Weight) CodeBits() int {
	switch w.storage.(type) {
	case int4Storage, nf4Storage:
		return 4
	}
	return int(8 * w.Parts[0].Bytes() / int64(max(w.Elements(), 1)))
}
