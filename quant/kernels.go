// Package quant holds the arithmetic and the bit layouts of the quantized formats.
//
// Everything works on a run of a tensor's row-major elements, so that callers can stream
// a weight through the cache. Byte slices are little-endian and may be unaligned.
// Constructors and Validate methods refuse bad data; a run that lies outside its
// tensor or a dtype that a method does not list is the caller's mistake, and panics.
package quant

import (
	"encoding/binary"
	"math"
	"unsafe"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
)

// Kernels picks the instruction set that the work runs on. All give the same bits,
// apart from the payloads of NaNs and the rounding of an Error's figures.
type Kernels struct{ level simd.Level }

var (
	// Fast uses the best instructions of this CPU.
	Fast = Kernels{simd.Best}
	// Portable is the scalar twin of Fast, with which validation decodes sampled tiles again.
	Portable = Kernels{simd.Portable}
)

// Widen fills dst from src, which holds F32, BF16, F16 or F64 values.
func (k Kernels) Widen(dst []float32, src []byte, dtype tensor.DType) {
	switch dtype {
	case tensor.F32:
		k.level.WidenF32(dst, src)
	case tensor.BF16:
		k.level.WidenBF16(dst, src)
	case tensor.F16:
		k.level.WidenF16(dst, src)
	case tensor.F64:
		for i := range dst {
			dst[i] = float32(math.Float64frombits(binary.LittleEndian.Uint64(src[8*i:])))
		}
	default:
		panic("quant: cannot widen " + dtype.String())
	}
}

// Narrow stores src as F32, BF16 or F16, rounded to nearest even.
func (k Kernels) Narrow(dst []byte, src []float32, dtype tensor.DType) {
	switch dtype {
	case tensor.F32:
		copy(dst[:4*len(src)], bytesOf(src))
	case tensor.BF16:
		k.level.NarrowBF16(dst, src)
	case tensor.F16:
		k.level.NarrowF16(dst, src)
	default:
		panic("quant: cannot narrow to " + dtype.String())
	}
}

// Round replaces each value with the nearest that a float dtype holds, ties to even.
func (k Kernels) Round(values []float32, dtype tensor.DType) {
	k.level.RoundValues(values, precisions[dtype].rounding)
}

// FirstMisrounded returns the first index at which rounded is not, bit for bit, what Round makes of values, or -1.
func (k Kernels) FirstMisrounded(values, rounded []float32, dtype tensor.DType) int {
	return k.level.FirstMisrounded(values, rounded, precisions[dtype].rounding)
}

// FirstBeyond returns the index of the first value that is NaN, is infinite or would round
// to infinity in a float dtype, or -1 if there is none.
func (k Kernels) FirstBeyond(values []float32, dtype tensor.DType) int {
	return k.level.FirstNotBelow(values, precisions[dtype].overflow)
}

// Transpose transposes src, a row-major matrix of so many columns, into dst, whose rows are dstStride values apart.
func (k Kernels) Transpose(dst []float32, dstStride int, src []float32, columns int) {
	k.level.TransposeWords(bytesOf(dst), bytesOf(src), 4*dstStride, 4*columns, len(src)/columns, columns)
}

// precision describes what rounding an F32 to a dtype does.
type precision struct {
	rounding  simd.Rounding
	overflow  float32 // the least magnitude that becomes infinite
	relative  float32 // the largest error, as a share of a normal value
	underflow float32 // the largest error of a subnormal value
}

var precisions = [...]precision{
	tensor.F32:  {rounding: simd.ToF32, overflow: float32(math.Inf(1))},
	tensor.F64:  {rounding: simd.ToF32, overflow: float32(math.Inf(1))},
	tensor.BF16: {rounding: simd.ToBF16, overflow: 0x1.FFp127, relative: 0x1p-8, underflow: 0x1p-134},
	tensor.F16:  {rounding: simd.ToF16, overflow: 65520, relative: 0x1p-11, underflow: 0x1p-25},
}

// bytesOf views floats as they are stored. Every supported CPU is little-endian.
func bytesOf(values []float32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), 4*len(values))
}
