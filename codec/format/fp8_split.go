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
	block, width := []int{s.reachInParts(whole.Shape, 1, rows), s.reach(whole.Shape, 2)}, whole.Shape[2]
	return func(first int) codec.Storage { return fp8Part{s.format, grid, first * width, width, 1, block} }
}

// SplitColumns implements codec.ColumnSplitter, and reads the scales as SplitRows does.
func (s fp8Storage) SplitColumns(whole *codec.Weight, columns int) func(matrix, first int) codec.Storage {
	grid := sync.OnceValues(func() (*quant.ScaleGrid, error) { return s.grid(whole) })
	block, width := []int{s.reachInParts(whole.Shape, 2, columns), s.reach(whole.Shape, 1)}, whole.Shape[2]
	return func(matrix, first int) codec.Storage {
		return fp8Part{s.format, grid, matrix*whole.Shape[1]*width + first, 1, width, block}
	}
}

// CanReorderRows implements codec.RowReorderer. The rows of a block share a scale, so they cannot be moved apart.
func (s fp8Storage) CanReorderRows() bool { return s.block == nil }

// reach is how far along an axis of a fused weight one scale holds.
func (s fp8Storage) reach(shape []int, axis int) int {
	switch blocked := axis - (len(s.scaleShape) - len(s.block)); {
	case axis >= len(s.scaleShape) || s.scaleShape[axis] == 1:
		return shape[axis]
	case blocked >= 0:
		return s.block[blocked]
	}
	return 1
}

// reachInParts is reach for an axis that is cut into parts of a length. A cut may fall inside a block.
func (s fp8Storage) reachInParts(shape []int, axis, length int) int {
	reach := s.reach(shape, axis)
	if length < shape[axis] {
		for other := length; other != 0; {
			reach, other = other, reach%other
		}
	}
	return reach
}

// fp8Part is a matrix that is cut from a fused FP8 weight.
type fp8Part struct {
	format    quant.FP8Format
	wholeGrid func() (*quant.ScaleGrid, error)
	// first and the strides place the matrix among the elements of the fused weight.
	first, rowStride, columnStride int
	// block is the largest that has one scale wherever it lies.
	block []int
}

func (s fp8Part) load(w *codec.Weight, rounding tensor.DType) (*quant.FP8, error) {
	whole, err := s.wholeGrid()
	if err != nil {
		return nil, err
	}
	rows, columns := w.Shape[0], w.Shape[1]
	scaleShape := []int{ceilDiv(rows, s.block[0]), ceilDiv(columns, s.block[1])}
	scales := slices.Repeat([]float32{1}, scaleShape[0]*scaleShape[1])
	for i := range scales {
		row, column := i/scaleShape[1]*s.block[0], i%scaleShape[1]*s.block[1]
		whole.Apply(s.first+row*s.rowStride+column*s.columnStride, scales[i:i+1])
	}
	grid, err := quant.NewScaleGrid(w.Shape, scaleShape, scales, s.block)
	return &quant.FP8{Format: s.format, Codes: w.Codes(), Grid: grid, Dims: w.Shape, Rounding: rounding}, err
}

func (s fp8Part) Packed(w *codec.Weight) (tensor.Packed, error) { return s.load(w, w.DType) }

func (s fp8Part) Decoder(w *codec.Weight) (codec.Decoder, error) {
	codes, err := s.load(w, tensor.F32)
	return fp8Decoder{codes}, err
}

func (fp8Part) Traits() codec.Traits { return fp8Traits }
