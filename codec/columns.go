package codec

import (
	"encoding/binary"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/tensor"
)

// ColumnSplitter is a Storage that has one code for each element, and so can be read transposed.
type ColumnSplitter interface {
	// SplitColumns returns a function that gives the Storage of so many columns of one of whole's matrices, transposed.
	SplitColumns(whole *Weight, columns int) func(matrix, first int) Storage
}

// SplitColumns cuts a stack of matrices into bands of so many columns, and transposes each.
// It reports false if the format cannot be cut.
func (w *Weight) SplitColumns(columns int) ([]*Weight, bool) {
	if view, isTransposed := w.Storage.(transposed); isTransposed {
		return view.original.SplitRows(columns)
	}
	splitter, canSplit := w.Storage.(ColumnSplitter)
	if !canSplit || len(w.Shape) != 3 || w.Elements() == 0 || w.Shape[2]%columns != 0 || w.DType == tensor.F64 {
		return nil, false
	}
	storageFrom, rows := splitter.SplitColumns(w, columns), w.Shape[1]
	var bands []*Weight
	for matrix := range w.Shape[0] {
		for first := 0; first < w.Shape[2]; first += columns {
			band := *w
			band.Shape, band.Storage, band.firstColumn = []int{columns, rows}, storageFrom(matrix, first), new(first)
			band.Parts = []*safetensors.Tensor{w.Parts[0].Rows(matrix*rows, rows)}
			bands = append(bands, &band)
		}
	}
	bands[0].Parts = append(bands[0].Parts, w.Parts[1:]...) // the scales count toward the model's size only once
	return bands, true
}

// DenseColumns serves a weight whose rows are stored as columns of plain floats, for a caller that can read them in
// place. It returns the mapped matrix, its shape, and the column that holds the weight's first row.
func (w *Weight) DenseColumns() (data []byte, shape []int, first int, ok bool) {
	if _, isDense := w.Storage.(Dense); !isDense || w.firstColumn == nil {
		return nil, nil, 0, false
	}
	return w.Parts[0].Data(), w.Parts[0].Shape, *w.firstColumn, true
}

// DenseRows is Dense for a caller that reads a run of rows at a time. Rows that are stored
// as columns are gathered at each call, so that no copy of the whole weight is held.
func (w *Weight) DenseRows() (rows func(first, count int) []byte, isDense bool) {
	if _, isDense := w.Storage.(Dense); !isDense {
		return nil, false
	}
	if w.firstColumn != nil {
		return w.gatherColumns, true
	}
	data := w.Codes()
	size := len(data) / w.Shape[0]
	return func(first, count int) []byte { return data[first*size:][:count*size] }, true
}

// gatherColumns returns the codes of count rows of a weight from SplitColumns, in row-major order.
func (w *Weight) gatherColumns(first, count int) []byte {
	stored, width := w.Parts[0], w.Shape[1]
	size := stored.DType.Bits() / 8
	codes := make([]byte, count*width*size)
	from := grid{stored.Data()[(*w.firstColumn+first)*size:], stored.Shape[1] * size, size}
	to := grid{codes, width * size, size}
	// A tile's lines on both sides stay in the L1 cache.
	const tile = 64
	for top := 0; top < width; top += tile {
		for left := 0; left < count; left += tile {
			transposeTile(to.at(left, top), from.at(top, left), min(tile, width-top), min(tile, count-left))
		}
	}
	return codes
}

// grid is a matrix of elements of size bytes, whose rows are stride bytes apart.
type grid struct {
	data         []byte
	stride, size int
}

func (g grid) at(row, column int) grid {
	g.data = g.data[row*g.stride+column*g.size:]
	return g
}

func transposeTile(to, from grid, rows, columns int) {
	if from.size == 2 && rows%4 == 0 && columns%4 == 0 {
		transposeHalves(to, from, rows, columns)
		return
	}
	for column := range columns {
		line := to.at(column, 0).data
		for row := range rows {
			for i := range from.size {
				line[row*from.size+i] = from.data[row*from.stride+column*from.size+i]
			}
		}
	}
}

// transposeHalves moves 16-bit elements in squares of four by four, each of which fits four 64-bit words.
func transposeHalves(to, from grid, rows, columns int) {
	const evenHalves, lowWord = 0x0000FFFF0000FFFF, 0x00000000FFFFFFFF
	order := binary.LittleEndian
	for column := 0; column < columns; column += 4 {
		for row := 0; row < rows; row += 4 {
			source, result := from.data[row*from.stride+2*column:], to.data[column*to.stride+2*row:]
			a, b := exchange(order.Uint64(source), order.Uint64(source[from.stride:]), 16, evenHalves)
			c, d := exchange(order.Uint64(source[2*from.stride:]), order.Uint64(source[3*from.stride:]), 16, evenHalves)
			a, c = exchange(a, c, 32, lowWord)
			b, d = exchange(b, d, 32, lowWord)
			order.PutUint64(result, a)
			order.PutUint64(result[to.stride:], b)
			order.PutUint64(result[2*to.stride:], c)
			order.PutUint64(result[3*to.stride:], d)
		}
	}
}

// exchange swaps the fields of b that mask selects with the fields of a that lie shift bits higher.
func exchange(a, b uint64, shift int, mask uint64) (uint64, uint64) {
	differing := (a>>shift ^ b) & mask
	return a ^ differing<<shift, b ^ differing
}
