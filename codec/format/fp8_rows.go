package format

import (
	"slices"
	"sync"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// SplitRows implements codec.RowSplitter. The whole weight's scales are read once, when a part first needs them.
func (s fp8Storage) SplitRows(whole *codec.Weight, rows int) func(first int) codec.Storage {
	grid := sync.OnceValues(func() (*quant.ScaleGrid, error) { return s.grid(whole) })
	block := s.tile(whole.Shape, rows)
	return func(first int) codec.Storage { return fp8Rows{s.format, grid, first, block} }
}

// CanReorderRows implements codec.RowReorderer. The rows of a block share a scale, so they cannot be moved apart.
func (s fp8Storage) CanReorderRows() bool { return s.block == nil }

// tile returns the largest block that has one scale wherever it lies in a matrix of so many rows, cut from a fused weight.
func (s fp8Storage) tile(shape []int, rows int) []int {
	// reach is how far along an axis one scale holds.
	reach := func(axis int) int {
		switch blocked := axis - (len(s.scaleShape) - len(s.block)); {
		case axis >= len(s.scaleShape) || s.scaleShape[axis] == 1:
			return shape[axis]
		case blocked >= 0:
			return s.block[blocked]
		}
		return 1
	}
	height := reach(1)
	if rows < shape[1] { // the cut may fall inside a block
		for other := rows; other != 0; {
			height, other = other, height%other
		}
	}
	return []int{height, reach(2)}
}

// fp8Rows is a run of rows of a fused FP8 weight.
type fp8Rows struct {
	format    quant.FP8Format
	wholeGrid func() (*quant.ScaleGrid, error)
	firstRow  int
	block     []int
}

func (s fp8Rows) load(w *codec.Weight, rounding tensor.DType) (*quant.FP8, error) {
	whole, err := s.wholeGrid()
	if err != nil {
		return nil, err
	}
	rows, columns := w.Shape[0], w.Shape[1]
	scaleShape := []int{ceilDiv(rows, s.block[0]), ceilDiv(columns, s.block[1])}
	scales := slices.Repeat([]float32{1}, scaleShape[0]*scaleShape[1])
	for i := range scales {
		row, column := i/scaleShape[1]*s.block[0], i%scaleShape[1]*s.block[1]
		whole.Apply((s.firstRow+row)*columns+column, scales[i:i+1])
	}
	grid, err := quant.NewScaleGrid(w.Shape, scaleShape, scales, s.block)
	return &quant.FP8{Format: s.format, Codes: w.Codes(), Grid: grid, Dims: w.Shape, Rounding: rounding}, err
}

func (s fp8Rows) Packed(w *codec.Weight) (tensor.Packed, error) { return s.load(w, w.DType) }

func (s fp8Rows) Decoder(w *codec.Weight) (codec.Decoder, error) {
	codes, err := s.load(w, tensor.F32)
	return fp8Decoder{codes}, err
}

func (fp8Rows) Traits() codec.Traits { return fp8Traits }
