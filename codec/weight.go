package codec

import (
	"cmp"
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
	// CodesName, if it is set, is the name that an output gives the weight's 4-bit integers in place of the usual one.
	CodesName string

	// Storage is nil for a weight that is not a float, which can only be copied.
	Storage Storage

	// storedRow, unless nil, says which stored row each of the weight's rows is.
	storedRow func(row int) int
	// firstColumn, unless nil, says that the weight's rows are the columns of the first part, from this one on.
	firstColumn *int
	// bySpans leaves it to the caller to keep the first part in memory.
	bySpans bool
}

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
	if w.firstColumn != nil { // the part's other columns belong to other weights
		size -= w.Parts[0].Bytes() - int64(w.Elements())*int64(w.CodeBits())/8
	}
	return size
}

// IsFloat reports whether the weight has a Decoder.
func (w *Weight) IsFloat() bool { return w.Storage != nil }

// unboundedBuffer matches the buffers in which models keep infinities: clipping bounds and attention masks.
var unboundedBuffer = regexp.MustCompile(`(^|[._])((min|max)(_val(ue)?)?|mask|mask_value|masked_bias)$`)

// MayBeInfinite reports whether the weight is a buffer in which an infinity is no damage.
func (w *Weight) MayBeInfinite() bool {
	return !w.IsPacked() && !strings.HasSuffix(w.Name, WeightSuffix) && unboundedBuffer.MatchString(w.Name)
}

// IsPacked reports whether the weight is quantized.
func (w *Weight) IsPacked() bool {
	_, canPack := w.Storage.(Packing)
	return canPack && w.Traits().Bits > 0 // a view is as quantized as what it shows
}

// Traits describes the weight's format.
func (w *Weight) Traits() Traits {
	if !w.IsFloat() {
		return Dense{}.Traits()
	}
	return w.Storage.Traits()
}

// Dense returns the mapped elements of a weight that is stored as plain floats of its DType.
// It reports false for any other, such as a view whose values are computed from the stored ones.
func (w *Weight) Dense() ([]byte, bool) {
	if _, isDense := w.Storage.(Dense); !isDense {
		return nil, false
	}
	return w.Codes(), true
}

// Decoder reads the weight's scales, and refuses any that are not finite.
func (w *Weight) Decoder() (Decoder, error) {
	if !w.IsFloat() {
		return nil, w.Refuse("holds %s, not floats", w.Format)
	}
	return w.Storage.Decoder(w)
}

// Packed returns a quantized weight as the tensor library takes it, decoding to DType.
func (w *Weight) Packed() (tensor.Packed, error) {
	format, isPacked := w.Storage.(Packing)
	if !isPacked {
		return nil, fmt.Errorf("%s is %s, not a packed format", w.Name, w.Format)
	}
	return format.Packed(w)
}

// Span returns the mapped bytes of the first part that hold count elements from first on.
// It is empty for a weight that is stored transposed or reordered, whose decoder reads all over the part.
func (w *Weight) Span(first, count int) []byte {
	if w.storedRow != nil || w.firstColumn != nil {
		return nil
	}
	bits := w.CodeBits()
	from, to := first*bits/8, ((first+count)*bits+7)/8
	if format, isScattered := w.Storage.(Scattering); isScattered && count > 0 {
		from, to = format.Span(w, first, count)
	}
	return w.Parts[0].View()[from:to]
}

// Codes gives a Storage the bytes of the first part. Rows that are stored out of order or as columns come as a copy.
func (w *Weight) Codes() []byte {
	if w.firstColumn != nil {
		return w.gatherColumns(0, w.Shape[0])
	}
	if w.bySpans {
		return w.Parts[0].View()
	}
	return InRowOrder(w, w.Parts[0].Data())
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
func (w *Weight) Refuse(format string, args ...any) error { return Refuse(w.Parts[0], format, args...) }

// Position returns the indices of a row-major element.
func (w *Weight) Position(element int) []int {
	position := make([]int, len(w.Shape))
	for axis := len(w.Shape) - 1; axis >= 0; axis-- {
		position[axis], element = element%w.Shape[axis], element/w.Shape[axis]
	}
	return position
}

// CodeBits is the number of bits in which the first part stores an element.
func (w *Weight) CodeBits() int { return cmp.Or(w.Traits().Bits, w.Parts[0].DType.Bits()) }
