package simd

import (
	"encoding/binary"
	"math"

	"github.com/x448/float16"
)

// WidenBF16 fills dst from the little-endian BF16 values in src, which may be unaligned.
func (l Level) WidenBF16(dst []float32, src []byte) {
	for i := range dst {
		dst[i] = math.Float32frombits(uint32(binary.LittleEndian.Uint16(src[2*i:])) << 16)
	}
}

// WidenF16 fills dst from the little-endian F16 values in src, which may be unaligned.
func (l Level) WidenF16(dst []float32, src []byte) {
	for i := range dst {
		dst[i] = float16.Frombits(binary.LittleEndian.Uint16(src[2*i:])).Float32()
	}
}

// NarrowBF16 stores src as BF16: rounded to nearest even, subnormals kept, NaN still NaN.
func (l Level) NarrowBF16(dst []byte, src []float32) {
	for i, value := range src {
		binary.LittleEndian.PutUint16(dst[2*i:], bf16Bits(value))
	}
}

// NarrowF16 stores src as F16: rounded to nearest even, subnormals kept, NaN still NaN.
func (l Level) NarrowF16(dst []byte, src []float32) {
	for i, value := range src {
		binary.LittleEndian.PutUint16(dst[2*i:], float16.Fromfloat32(value).Bits())
	}
}

func bf16Bits(value float32) uint16 {
	if value != value {
		return 0x7FC0
	}
	bits := math.Float32bits(value)
	return uint16((bits + 0x7FFF + bits>>16&1) >> 16)
}
