package tensortest

import (
	"encoding/binary"
	"math"

	"github.com/x448/float16"

	"github.com/requant-project/requant/tensor"
)

// encode stores a value as the contract says that Copy does, using no back end's code.
func encode(dst []byte, dtype tensor.DType, value float64) {
	switch dtype {
	case tensor.F64:
		binary.LittleEndian.PutUint64(dst, math.Float64bits(value))
	case tensor.F32:
		binary.LittleEndian.PutUint32(dst, math.Float32bits(float32(value)))
	case tensor.BF16:
		bits := math.Float32bits(float32(value))
		binary.LittleEndian.PutUint16(dst, uint16((bits+0x7fff+bits>>16&1)>>16))
	case tensor.F16:
		binary.LittleEndian.PutUint16(dst, float16.Fromfloat32(float32(value)).Bits())
	case tensor.I32:
		binary.LittleEndian.PutUint32(dst, uint32(int32(value)))
	case tensor.Bool:
		dst[0] = byte(truth(value != 0))
	}
}

func decode(src []byte, dtype tensor.DType) float64 {
	switch dtype {
	case tensor.F64:
		return math.Float64frombits(binary.LittleEndian.Uint64(src))
	case tensor.F32:
		return float64(math.Float32frombits(binary.LittleEndian.Uint32(src)))
	case tensor.BF16:
		return float64(math.Float32frombits(uint32(binary.LittleEndian.Uint16(src)) << 16))
	case tensor.F16:
		return float64(float16.Frombits(binary.LittleEndian.Uint16(src)).Float32())
	case tensor.I32:
		return float64(int32(binary.LittleEndian.Uint32(src)))
	}
	return float64(src[0])
}

func rounded(dtype tensor.DType, value float64) float64 {
	var stored [8]byte
	encode(stored[:], dtype, value)
	return decode(stored[:], dtype)
}

func truth(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}

func count(shape []int) int {
	total := 1
	for _, length := range shape {
		total *= length
	}
	return total
}

func tabulate[T any](length int, element func(i int) T) []T {
	values := make([]T, length)
	for i := range values {
		values[i] = element(i)
	}
	return values
}

func sum(length int, term func(i int) float64) float64 {
	var total float64
	for i := range length {
		total += term(i)
	}
	return total
}

func logSumExp(row []float64) float64 {
	top := math.Inf(-1)
	for _, value := range row {
		top = max(top, value)
	}
	return top + math.Log(sum(len(row), func(i int) float64 { return math.Exp(row[i] - top) }))
}

func sigmoid(x float64) float64 { return 1 / (1 + math.Exp(-x)) }
