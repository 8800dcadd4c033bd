package format

import (
	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// absmaxRule is the arithmetic of a format of one-byte codes whose scales follow each block's largest magnitude.
type absmaxRule struct {
	// scale returns the scale to store for a block, and the factor that encode takes for it.
	scale  func(absmax float32, dtype tensor.DType) (scale, factor float32)
	encode func(k quant.Kernels, codes []byte, values []float32, first int, factors *quant.ScaleGrid)
}

// bandRows is the number of rows that are surveyed together. The height of every block divides it.
const bandRows = 128

// absmaxEncoder is a codec.Surveyor that writes codes and then one tensor of scales.
type absmaxEncoder struct {
	rule absmaxRule
	// grid holds a band's largest magnitudes until it is settled, and its factors after.
	grid                 *quant.ScaleGrid
	scales               []float32
	dtype                tensor.DType
	bandSize, bandScales int
}

// newAbsmaxEncoder gives each block of a matrix a scale in dtype.
func newAbsmaxEncoder(w *codec.Weight, block []int, dtype tensor.DType, rule absmaxRule) *absmaxEncoder {
	rows, columns := ceilDiv(w.Shape[0], block[0]), ceilDiv(w.Shape[1], block[1])
	grid, err := quant.NewScaleGrid(w.Shape, []int{rows, columns}, make([]float32, rows*columns), block)
	if err != nil {
		panic(err) // the scale's shape comes from the weight's
	}
	return &absmaxEncoder{
		rule: rule, grid: grid, scales: make([]float32, rows*columns), dtype: dtype,
		bandSize: bandRows * w.Shape[1], bandScales: bandRows / block[0] * columns,
	}
}

func (e *absmaxEncoder) BandSize() int { return e.bandSize }

func (e *absmaxEncoder) Survey(k quant.Kernels, values []float32, first int) {
	k.RaisePeaks(e.grid, values, first)
}

func (e *absmaxEncoder) Settle(first int) {
	from, values := first/e.bandSize*e.bandScales, e.grid.Values()
	for i := from; i < min(from+e.bandScales, len(values)); i++ {
		e.scales[i], values[i] = e.rule.scale(values[i], e.dtype)
	}
}

func (*absmaxEncoder) Offset(element int) int { return element }

func (e *absmaxEncoder) Encode(k quant.Kernels, dst []byte, values []float32, first int) {
	e.rule.encode(k, dst, values, first, e.grid)
}

func (e *absmaxEncoder) Finish() [][]byte { return [][]byte{codec.Narrowed(e.scales, e.dtype)} }
