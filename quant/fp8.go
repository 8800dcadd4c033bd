package quant

import (
	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
)

// FP8Format names an 8-bit float format.
type FP8Format uint8

const (
	// E4M3 reaches 448 and has no infinity.
	E4M3 = FP8Format(simd.E4M3)
	// E5M2 is the high byte of an F16.
	E5M2 = FP8Format(simd.E5M2)
	// E4M3FNUZ and E5M2FNUZ, AMD's formats, have a bias one higher, and NaN in place of negative zero.
	E4M3FNUZ = FP8Format(simd.E4M3FNUZ)
	E5M2FNUZ = FP8Format(simd.E5M2FNUZ)
)

// FP8 is a weight stored as 8-bit floats with scales. An element is the F32 product
// of its code's value and its scale, rounded once to Rounding.
type FP8 struct {
	Format   FP8Format
	Codes    []byte
	Grid     *ScaleGrid
	Dims     []int
	Rounding tensor.DType // F32 leaves the product as it is
}

var _ tensor.Packed = (*FP8)(nil)

// Shape returns Dims.
func (w *FP8) Shape() []int { return w.Dims }

// DType returns Rounding.
func (w *FP8) DType() tensor.DType { return w.Rounding }

// Decode fills dst with the row-major elements from first on.
func (w *FP8) Decode(dst []float32, first int) { w.DecodeWith(Fast, dst, first) }

// DecodeWith is Decode on the given kernels.
func (w *FP8) DecodeWith(k Kernels, dst []float32, first int) {
	codes, rounding := w.Codes[first:], precisions[w.Rounding].rounding
	w.Grid.eachSpan(first, len(dst), func(from, to int, scales []float32, run int) {
		k.level.DecodeFP8(dst[from:to], codes[from:to], simd.FP8(w.Format), scales, run, rounding)
	})
}
