package round

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

// tiny is a positive number whose reciprocal is well within F32.
const tiny = 1e-30

// sumOfSquares first brings t to unit size, so that neither huge nor tiny values leave F32's range.
func sumOfSquares(t *tensor.Tensor) float64 {
	sizes := t.Abs()
	largest := sizes.Max()
	square := func(t *tensor.Tensor) *tensor.Tensor { return t.Mul(t) }
	squares := chain(sizes, func(t *tensor.Tensor) *tensor.Tensor { return t.Div(largest) }, square)
	defer squares.Free()
	read := items(largest, squares.Sum())
	if !(read[0] > tiny) {
		return read[0] * read[0]
	}
	return read[1] * read[0] * read[0]
}

func sumsOfSquares(ts ...*tensor.Tensor) []float64 {
	return tensor.Map(ts[0].Device(), len(ts), 0, func(i int) float64 { return sumOfSquares(ts[i]) })
}

// largestOf is the greatest magnitude in t, or NaN if t holds one.
func largestOf(t *tensor.Tensor) float64 {
	read := items(t.Max(), t.Min())
	return math.Max(read[0], -read[1])
}

// items reads some scalars with one wait for the device.
func items(scalars ...*tensor.Tensor) []float64 {
	return tensor.Map(scalars[0].Device(), len(scalars), 0, func(i int) float64 { return scalars[i].Item() })
}
