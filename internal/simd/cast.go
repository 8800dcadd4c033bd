package simd

import (
	"encoding/binary"
	"math"

	"github.com/x448/float16"
)

//go:generate go run -C gen ./quant -pkg simd -out ../quant_amd64.s -stubs ../quant_amd64.go -dispatch ../quant_dispatch

// Each kernel below hands its slices to a generated method, which works on the leading
// whole vectors and returns how much it did (nothing, when portable). A scalar loop does the rest.

// Rounding names the set of values that a kernel rounds its results to, ties to even.
type Rounding int

// The roundings. The generator relies on their order.
const (
	ToF32 Rounding = iota
	ToBF16
	ToF16
)

// WidenBF16 fills dst from the little-endian BF16 values in src, which may be unaligned.
func (l Level) WidenBF16(dst []float32, src []byte) {
	src = src[:2*len(dst)]
	for i := l.widenBF16(dst, src); i < len(dst); i++ {
		dst[i] = bf16Value(binary.LittleEndian.Uint16(src[2*i:]))
	}
}

// WidenF16 fills dst from the little-endian F16 values in src, which may be unaligned.
func (l Level) WidenF16(dst []float32, src []byte) {
	src = src[:2*len(dst)]
	for i := l.widenF16(dst, src); i < len(dst); i++ {
		dst[i] = float16.Frombits(binary.LittleEndian.Uint16(src[2*i:])).Float32()
	}
}

// WidenF32 fills dst from the little-endian F32 values in src. Unlike copy, it fetches what follows src ahead.
func (l Level) WidenF32(dst []float32, src []byte) {
	src = src[:4*len(dst)]
	for i := l.widenF32(dst, src); i < len(dst); i++ {
		dst[i] = math.Float32frombits(binary.LittleEndian.Uint32(src[4*i:]))
	}
}

// NarrowBF16 stores src as BF16: rounded to nearest even, subnormals kept, NaN still NaN.
func (l Level) NarrowBF16(dst []byte, src []float32) {
	dst = dst[:2*len(src)]
	for i := l.narrowBF16(dst, src); i < len(src); i++ {
		binary.LittleEndian.PutUint16(dst[2*i:], bf16Bits(src[i]))
	}
}

// NarrowF16 stores src as F16: rounded to nearest even, subnormals kept, NaN still NaN.
func (l Level) NarrowF16(dst []byte, src []float32) {
	dst = dst[:2*len(src)]
	for i := l.narrowF16(dst, src); i < len(src); i++ {
		binary.LittleEndian.PutUint16(dst[2*i:], float16.Fromfloat32(src[i]).Bits())
	}
}

// RoundValues rounds values in place, as narrowing and widening them would.
func (l Level) RoundValues(values []float32, rounding Rounding) {
	if rounding == ToF32 {
		return
	}
	for i := l.roundValues(values, int(rounding)); i < len(values); i++ {
		values[i] = rounding.apply(values[i])
	}
}

// FirstMisrounded returns the first index at which rounded differs in any bit from the rounding of values, or -1.
func (l Level) FirstMisrounded(values, rounded []float32, rounding Rounding) int {
	rounded = rounded[:len(values)]
	for i := l.skipRounded(values, rounded, int(rounding)); i < len(values); i++ {
		if math.Float32bits(rounding.apply(values[i])) != math.Float32bits(rounded[i]) {
			return i
		}
	}
	return -1
}

func (r Rounding) apply(value float32) float32 {
	switch r {
	case ToBF16:
		return bf16Value(bf16Bits(value))
	case ToF16:
		return float16.Fromfloat32(value).Float32()
	}
	return value
}

func bf16Value(bits uint16) float32 { return math.Float32frombits(uint32(bits) << 16) }

func bf16Bits(value float32) uint16 {
	const quietNaN = 0x7FC0
	if value != value {
		return quietNaN
	}
	bits := math.Float32bits(value)
	return uint16((bits + 0x7FFF + bits>>16&1) >> 16)
}
