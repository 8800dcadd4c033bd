package quant

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

// int8Offset is added to a signed code to store it as a byte, as compressed-tensors does when it packs.
const int8Offset = 128

// Int8 is a weight of symmetric 8-bit integers with scales. An element is the F32 product
// of its code, from -128 to 127, and its scale, rounded once to Rounding.
type Int8 struct {
	// Codes holds each code plus 128.
	Codes    []byte
	Grid     *ScaleGrid
	Dims     []int
	Rounding tensor.DType
}

var _ tensor.Packed = (*Int8)(nil)

// Shape returns Dims.
func (w *Int8) Shape() []int { return w.Dims }

// DType returns Rounding.
func (w *Int8) DType() tensor.DType { return w.Rounding }

// Decode fills dst with the row-major elements from first on.
func (w *Int8) Decode(dst []float32, first int) { w.DecodeWith(Fast, dst, first) }

// int8Values holds the value of each stored byte. Looking it up is quicker than converting it.
var int8Values = func() (values [256]float32) {
	for code := range values {
		values[code] = float32(code - int8Offset)
	}
	return values
}()

// DecodeWith is Decode on the given kernels.
func (w *Int8) DecodeWith(k Kernels, dst []float32, first int) {
	for i, code := range w.Codes[first:][:len(dst)] {
		dst[i] = int8Values[code]
	}
	w.Grid.apply(k, first, dst)
	k.Round(dst, w.Rounding)
}

// Check holds a run of decoded values against the source that w was quantized from. It returns the run's error
// and the index of the first element that rounding does not explain, or -1.
func (w *Int8) Check(k Kernels, source, decoded []float32, first int) (Error, int) {
	// Tools that divide in BF16 round the quotient before they round to a code, which adds a quarter of a step.
	// A scale that was rounded down clips the largest value by up to one step in 128.
	const steps, relative = 0.76, 1.01 / 128
	return k.Compare(source, decoded), k.firstNotNear(w.Grid, source, decoded, first, relative, steps)
}

var largestFinite = map[tensor.DType]float32{tensor.F32: math.MaxFloat32, tensor.BF16: 0x1.FEp127, tensor.F16: 65504}

// Int8Scale returns the scale, as a dtype, for values of a largest magnitude. It is that of compressed-tensors,
// peak / 127.5, except near the ends of the dtype's range.
func Int8Scale(peak float32, dtype tensor.DType) float32 {
	if peak == 0 {
		return 1
	}
	// The cap keeps the code -128 finite.
	return roundScale(min(max(peak, peakFloor)/127.5, largestFinite[dtype]/128), dtype)
}

// EncodeInt8 writes the codes nearest to a run of a weight divided by its scales. Ties go to the even code.
func (Kernels) EncodeInt8(codes []byte, values []float32, first int, scales *ScaleGrid) {
	// Adding 1.5 * 2^23 rounds an F32 to an integer, and leaves that in the low bits.
	const shift, shiftBits = 0x1.8p23, 0x4B400000
	scales.eachSpan(first, len(values), func(from, to int, scales []float32, run int) {
		for ; from < to; from, scales = from+run, scales[1:] {
			block := values[from:min(from+run, to)]
			dst, scale := codes[from:][:len(block)], scales[0]
			for i, value := range block {
				code := int32(math.Float32bits(value/scale+shift)) - shiftBits
				dst[i] = byte(min(max(code+int8Offset, 0), math.MaxUint8))
			}
		}
	})
}
