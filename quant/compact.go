package quant

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

// CompactBytes is the size of what Compact makes of so many values.
func CompactBytes(count int) int { return ceilDiv(count, 2) + 4*ceilDiv(count, NF4BlockSize) }

// Compact stores values in 4.5 bits each, for files that only requant reads: NF4 codes, and then each block's absmax.
// If a value is not finite, nor will the first ones be that Expand returns.
func Compact(values []float32) []byte {
	codes := ceilDiv(len(values), 2)
	data, absmax := make([]byte, CompactBytes(len(values))), make([]float32, ceilDiv(len(values), NF4BlockSize))
	Fast.EncodeNF4(data[:codes], absmax, values)
	if Fast.FirstBeyond(values, tensor.BF16) >= 0 {
		absmax[0] = float32(math.NaN())
	}
	Fast.Narrow(data[codes:], absmax, tensor.F32)
	return data
}

// Expand undoes Compact, given the number of values.
func Expand(data []byte, count int) []float32 {
	codes, values := ceilDiv(count, 2), make([]float32, count)
	packed := NF4{
		Dims: []int{count}, Rounding: tensor.F32, BlockSize: NF4BlockSize,
		Codes: data[:codes], Codebook: nf4Codebook[:], Absmax: data[codes:],
	}
	packed.Decode(values, 0)
	return values
}
