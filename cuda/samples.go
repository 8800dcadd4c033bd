//go:build cuda

package cuda

import (
	"math/rand/v2"

	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// This file makes random packed weights, for the self-test and the tests.

func normalValues(random *rand.Rand, count int) []float32 {
	values := make([]float32, count)
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	return values
}

func sampleNF4(random *rand.Rand, rounding tensor.DType, nested bool, shape ...int) *quant.NF4 {
	count := elements(shape)
	absmax := make([]float32, ceilDiv(count, quant.NF4BlockSize))
	w := &quant.NF4{
		Dims: shape, Rounding: rounding, BlockSize: quant.NF4BlockSize,
		Codes: make([]byte, ceilDiv(count, 2)), Codebook: quant.NF4Codebook(), Absmax: floatBytes(absmax),
	}
	quant.Portable.EncodeNF4(w.Codes, absmax, normalValues(random, count))
	if nested {
		w.Absmax, w.Nested = quant.DoubleQuantize(absmax)
	}
	return w
}

// sampleFP8 has a scale for each block, and only codes that are finite in both formats.
func sampleFP8(random *rand.Rand, rounding tensor.DType, format quant.FP8Format, shape, block []int) *quant.FP8 {
	scaleShape := make([]int, len(shape))
	for axis := range shape {
		scaleShape[axis] = ceilDiv(shape[axis], block[axis])
	}
	grid, err := quant.NewScaleGrid(shape, scaleShape, normalValues(random, elements(scaleShape)), block)
	if err != nil {
		panic(err) // the grid is made to fit
	}
	codes := make([]byte, elements(shape))
	for i := range codes {
		codes[i] = byte(random.IntN(0x50) | random.IntN(2)<<7)
	}
	return &quant.FP8{Format: format, Codes: codes, Grid: grid, Dims: shape, Rounding: rounding}
}

func sampleInt4(random *rand.Rand, rounding tensor.DType, rows, columns, groupSize int) *quant.Int4 {
	groups := rows * ceilDiv(columns, groupSize)
	nibbles := make([]byte, rows*columns+groups)
	for i := range nibbles {
		nibbles[i] = byte(random.IntN(16))
	}
	return &quant.Int4{
		Dims: []int{rows, columns}, Rounding: rounding, GroupSize: groupSize,
		Codes: quant.PackInt4(nibbles[groups:], rows, columns).Data, Scales: normalValues(random, groups),
		Zeros: nibbles[:groups],
	}
}
