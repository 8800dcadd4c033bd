package cpu

import (
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu/internal/kernel"
)

const (
	// band is how many rows are transposed at a time.
	band = 16
	// rowsAhead is how far prefetching runs before reading.
	rowsAhead = 8
)

// matrix is its first row and the distance to the next.
type matrix struct {
	run
	rowStride int
}

func (m matrix) row(i int) run {
	m.first += i * m.rowStride
	return m.run
}

// at drops the rows above i and the columns left of j.
func (m matrix) at(i, j int) matrix { return matrix{m.row(i).from(j), m.rowStride} }

func (m matrix) transposed() matrix {
	m.stride, m.rowStride = m.rowStride, m.stride
	return m
}

func (m matrix) columnMajor() bool { return m.rowStride == 1 && m.stride != 1 }

// loadMatrix copies src to the row-major dst, reading along whichever axis is contiguous.
func (e *engine[T]) loadMatrix(s *scratch, dst []T, dstStride int, src matrix, rows, columns int) {
	if src.columnMajor() {
		e.transposeWords(s, e.Plain, dst, dstStride, src.transposed(), columns, rows)
		return
	}
	for i := range rows {
		e.loadInto(s, dst[i*dstStride:][:columns], src.row(i))
	}
}

// loadWords fills dst with n elements of src as the multiplier's words. Half a pair is padded with zero.
func (e *engine[T]) loadWords(s *scratch, by *kernel.Multiplier[T], dst []T, src run, n int) {
	if by.Depth == 1 {
		e.loadInto(s, dst[:n], src)
		return
	}
	mark := s.used
	if src.holds(tensor.BF16) {
		dst[(n-1)/2] = 0
		copy(reinterpret[uint16](dst), elements[uint16](src)[:n])
	} else {
		e.Pair(dst, e.load(s, src, n))
	}
	s.release(mark)
}

// transposeWords writes each of src's rows, as words, down one column of dst.
func (e *engine[T]) transposeWords(s *scratch, by *kernel.Multiplier[T], dst []T, dstStride int, src matrix, rows, n int) {
	steps := ceilDiv(n, by.Depth)
	if by.Depth == 1 && src.holds(e.native) || by.Depth == 2 && src.holds(tensor.BF16) && n%2 == 0 && src.rowStride%2 == 0 {
		e.Transpose(dst, dstStride, reinterpret[T](src.bytes()), src.rowStride/by.Depth, rows, steps)
		return
	}
	mark, stride := s.used, paddedStride(steps)
	words := take[T](s, band*stride)
	for top := 0; top < rows; top += band {
		height := min(band, rows-top)
		for i := range height {
			e.loadWords(s, by, words[i*stride:], src.row(top+i), n)
		}
		e.Transpose(dst[top:], dstStride, words, stride, height, steps)
	}
	s.release(mark)
}

// paddedStride spaces rows an odd number of cache lines apart, so that they use different cache sets.
func paddedStride(words int) int { return roundUp(words, 16) | 16 }

// packLeft writes a block of a left operand as rows of words.
func (e *engine[T]) packLeft(s *scratch, by *kernel.Multiplier[T], dst []T, dstStride int, src matrix, rows, depth int) {
	if by.Depth == 1 {
		e.loadMatrix(s, dst, dstStride, src, rows, depth)
		return
	}
	for i := range rows {
		e.loadWords(s, by, dst[i*dstStride:], src.row(i), depth)
	}
}

// packRight writes a block of a right operand as panels of [steps, by.Width] words that
// start panelStride apart. Columns past the last are zero.
func (e *engine[T]) packRight(s *scratch, by *kernel.Multiplier[T], dst []T, panelStride int, src matrix, depth, columns int) {
	width, steps, mark := by.Width, ceilDiv(depth, by.Depth), s.used
	if columns%width != 0 {
		clear(dst[columns/width*panelStride:][:steps*width])
	}
	switch {
	case src.columnMajor():
		for left := 0; left < columns; left += width {
			e.transposeWords(s, by, dst[left/width*panelStride:], width, src.at(0, left).transposed(), min(width, columns-left), depth)
		}
	case by.Depth == 1:
		for step := range steps {
			e.prefetchRows(src, step+rowsAhead, min(depth, step+rowsAhead+1), columns)
			row := e.load(s, src.row(step), columns)
			for left, at := 0, step*width; left < columns; left, at = left+width, at+panelStride {
				copy(dst[at:at+width], row[left:])
			}
			s.release(mark)
		}
	default:
		for step := range steps {
			e.prefetchRows(src, 2*step+rowsAhead, min(depth, 2*step+rowsAhead+2), columns)
			even, odd := e.halves(s, src, 2*step, depth, columns), e.halves(s, src, 2*step+1, depth, columns)
			e.Interleave(dst[step*width:], panelStride, even, odd)
			s.release(mark)
		}
	}
}

// prefetchRows starts fetching rows that will soon be read. The hardware cannot guess where they begin.
func (e *engine[T]) prefetchRows(src matrix, from, to, columns int) {
	for i := from; i < to && src.holds(src.dtype); i++ {
		e.Prefetch(src.row(i).bytes()[:columns*src.dtype.Size()])
	}
}

// halves returns row i of src in BF16, or zeros if src has no such row.
func (e *engine[T]) halves(s *scratch, src matrix, i, rows, columns int) []uint16 {
	if i < rows && src.holds(tensor.BF16) {
		return elements[uint16](src.row(i))[:columns]
	}
	words := take[T](s, ceilDiv(columns, 2))
	if i < rows {
		e.loadWords(s, e.Paired, words, src.row(i), columns)
	} else {
		clear(words)
	}
	return reinterpret[uint16](words)[:columns]
}
