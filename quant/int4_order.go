package quant

import (
	"encoding/binary"
	"slices"
	"unsafe"
)

// Int4Order is a way to store a matrix [rows, columns] of 4-bit codes, eight to a little-endian 32-bit word.
type Int4Order uint8

const (
	// ByRows is [rows, ceil(columns/8)] words, lowest nibble first, as compressed-tensors stores codes.
	ByRows Int4Order = iota
	// ByColumns is the words of ByRows transposed, as GPTQ stores codes.
	ByColumns
	// Interleaved is [columns, rows/8] words, each with rows 0, 2, 4, 6, 1, 3, 5, 7 of eight, as in AWQ's GEMM layout.
	Interleaved
)

const (
	wordBytes    = 4
	codesPerWord = 8
	// lineWords fill a cache line. Transposing goes a square of lines at a time, since rows whose
	// length is a power of two would otherwise evict each other.
	lineWords = 16
	// Int4Panel is the number of rows or columns that fill whole cache lines in every order.
	Int4Panel = lineWords * codesPerWord
)

var inOrder, interleave = [codesPerWord]int{0, 1, 2, 3, 4, 5, 6, 7}, [codesPerWord]int{0, 2, 4, 6, 1, 3, 5, 7}

// Int4RowBytes is the size of a row in the order ByRows.
func Int4RowBytes(columns int) int { return wordBytes * ceilDiv(columns, codesPerWord) }

// Int4Codes is a stored matrix of codes. Unless it is ByRows, 8 divides Columns; if Interleaved, Rows too.
type Int4Codes struct {
	Order         Int4Order
	Rows, Columns int
	Data          []byte
}

// PackInt4 packs a row-major matrix of codes, 0 to 15 and one to a byte, ByRows. Padding is zero.
func PackInt4(plain []byte, rows, columns int) Int4Codes {
	rowBytes := Int4RowBytes(columns)
	data := make([]byte, rows*rowBytes)
	for row := range rows {
		from, to := plain[row*columns:][:columns], data[row*rowBytes:][:rowBytes]
		for ; len(from) >= codesPerWord; from, to = from[codesPerWord:], to[wordBytes:] {
			x := binary.LittleEndian.Uint64(from)
			x = (x | x>>4) & 0x00FF00FF00FF00FF
			x = (x | x>>8) & 0x0000FFFF0000FFFF
			binary.LittleEndian.PutUint32(to, uint32(x|x>>16))
		}
		for i, code := range from {
			to[i/2] |= code << (i % 2 * 4)
		}
	}
	return Int4Codes{ByRows, rows, columns, data}
}

// Window returns part of the matrix ByRows, in buffer if that is large enough.
// column is a multiple of 8, and in an Interleaved matrix so are row and rows.
func (c Int4Codes) Window(k Kernels, buffer []byte, row, rows, column, columns int) Int4Codes {
	rowBytes := Int4RowBytes(columns)
	dst := words{resized(buffer, rows*rowBytes), rowBytes}
	switch c.Order {
	case ByRows:
		src := words{c.Data, Int4RowBytes(c.Columns)}
		for i := range rows {
			copy(dst.from(i, 0)[:rowBytes], src.from(row+i, column/codesPerWord))
		}
	case ByColumns:
		src := words{c.Data, wordBytes * c.Rows}
		k.transposeWords(dst, words{src.from(column/codesPerWord, row), src.stride}, rowBytes/wordBytes, rows)
	case Interleaved:
		src := words{c.Data, c.Rows / 2}
		src.data = src.from(column, row/codesPerWord)
		k.transposeNibbles(dst, src, columns, rows/codesPerWord, &interleave, &inOrder)
	}
	return Int4Codes{ByRows, rows, columns, dst.data}
}

// Row returns one row ByRows. It finds each code by itself, and so shares nothing with Window.
func (c Int4Codes) Row(row int) []byte {
	data, within := make([]byte, Int4RowBytes(c.Columns)), slices.Index(interleave[:], row%codesPerWord)
	for column := range c.Columns {
		word, nibble := row*len(data)/wordBytes+column/codesPerWord, column%codesPerWord
		switch c.Order {
		case ByColumns:
			word = column/codesPerWord*c.Rows + row
		case Interleaved:
			word, nibble = (column*c.Rows+row)/codesPerWord, within
		}
		data[column/2] |= c.Data[word*wordBytes+nibble/2] >> (nibble % 2 * 4) & 15 << (column % 2 * 4)
	}
	return data
}

// Interleave turns a matrix that is ByRows into an Interleaved one, in buffer if that is large enough.
func (c Int4Codes) Interleave(buffer []byte) Int4Codes {
	dst := words{resized(buffer, c.Rows*c.Columns/2), c.Rows / 2}
	Fast.transposeNibbles(dst, words{c.Data, c.Columns / 2}, c.Rows, c.Columns/codesPerWord, &inOrder, &interleave)
	return Int4Codes{Interleaved, c.Rows, c.Columns, dst.data}
}

func resized(buffer []byte, size int) []byte { return slices.Grow(buffer[:0], size)[:size] }

// words is a matrix of 32-bit words whose rows start stride bytes apart.
type words struct {
	data   []byte
	stride int
}

func (w words) from(row, word int) []byte { return w.data[row*w.stride+word*wordBytes:] }

const lineBytes = lineWords * wordBytes

// tile is a copy of up to one cache line from each of some rows, eight rows at a time.
type tile [lineWords][codesPerWord][lineBytes]byte

func (t *tile) bytes() []byte { return unsafe.Slice(&t[0][0][0], unsafe.Sizeof(*t)) }

// eachTile cuts src, rows by width words, into tiles. Line n of each eight comes from row order[n] of eight.
func (k Kernels) eachTile(
	src words, rows, width int, order *[codesPerWord]int, visit func(t *tile, row, rows, word, width int),
) {
	var t tile
	for row := 0; row < rows; row += Int4Panel {
		for word := 0; word < width; word += lineWords {
			high, wide := min(Int4Panel, rows-row), min(lineWords, width-word)
			for n := range min(codesPerWord, high) {
				k.level.CopyLines(t.bytes()[n*lineBytes:], src.from(row+order[n], word),
					codesPerWord*lineBytes, codesPerWord*src.stride, ceilDiv(high-n, codesPerWord), wide*wordBytes)
			}
			visit(&t, row, high, word, wide)
		}
	}
}

func (k Kernels) transposeWords(dst, src words, rows, width int) {
	k.eachTile(src, rows, width, &inOrder, func(t *tile, row, rows, word, width int) {
		k.level.TransposeWords(dst.from(word, row), t.bytes(), dst.stride, lineBytes, rows, width)
	})
}

// transposeNibbles transposes a matrix of codes, eight by eight. Nibble n of a word of src goes to
// row to[n] of eight in dst, and nibble n of a word of dst comes from row from[n] of eight in src.
func (k Kernels) transposeNibbles(dst, src words, rows, width int, to, from *[codesPerWord]int) {
	k.eachTile(src, rows, width, from, func(t *tile, row, rows, word, width int) {
		for eight := range rows / codesPerWord {
			k.level.TransposeNibbles(&t[eight])
		}
		for n, within := range to {
			k.level.TransposeWords(dst.from(word*codesPerWord+within, row/codesPerWord), t.bytes()[n*lineBytes:],
				codesPerWord*dst.stride, codesPerWord*lineBytes, rows/codesPerWord, width)
		}
	})
}
