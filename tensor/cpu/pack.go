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

// matrixOver views memory that belongs to no tensor as a row-major matrix.
func (e *engine[T]) matrixOver(values []T, rowStride int) matrix {
	return matrix{run{&buffer{data: reinterpret[byte](values)}, e.native, 0, 1}, rowStride}
}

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
func (e *engine[T]) transposeWords(
	s *scratch, by *kernel.Multiplier[T], dst []T, dstStride int, src matrix, rows, n int,
) {
	steps := ceilDiv(n, by.Depth)
	alignedPairs := by.Depth == 2 && src.holds(tensor.BF16) && n%2 == 0 && src.rowStride%2 == 0
	if alignedPairs || by.Depth == 1 && src.holds(e.native) {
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
func (e *engine[T]) packLeft(
	s *scratch, by *kernel.Multiplier[T], dst []T, dstStride int, src matrix, rows, depth int,
) {
	switch {
	case by.Depth == 1:
		e.loadMatrix(s, dst, dstStride, src, rows, depth)
	case src.columnMajor(): // pairing first leaves half as many words to transpose
		mark, steps := s.used, ceilDiv(depth, by.Depth)
		panel := take[T](s, steps*by.Width)
		for top := 0; top < rows; top += by.Width {
			height := min(by.Width, rows-top)
			e.packRight(s, by, panel, len(panel), src.at(top, 0).transposed(), depth, height)
			e.Transpose(dst[top*dstStride:], dstStride, panel, by.Width, steps, height)
		}
		s.release(mark)
	default:
		for i := range rows {
			e.loadWords(s, by, dst[i*dstStride:], src.row(i), depth)
		}
	}
}

// packRight writes a block of a right operand as panels of [steps, by.Width] words that
// start panelStride apart. Columns past the last are zero.
func (e *engine[T]) packRight(
	s *scratch, by *kernel.Multiplier[T], dst []T, panelStride int, src matrix, depth, columns int,
) {
	width, whole := by.Width, columns/by.Width
	switch {
	case src.columnMajor():
		if columns%width != 0 {
			clear(dst[whole*panelStride:][:ceilDiv(depth, by.Depth)*width])
		}
		for left := 0; left < columns; left += width {
			panel := dst[left/width*panelStride:]
			e.transposeWords(s, by, panel, width, src.at(0, left).transposed(), min(width, columns-left), depth)
		}
	case src.holds(e.native) && whole > 0 && depth >= by.Depth:
		steps := depth / by.Depth
		by.Spread(dst, panelStride, elements[T](src.run), src.rowStride, steps, whole)
		if done := steps * by.Depth; done < depth {
			e.spreadCopies(s, by, dst[steps*width:], panelStride, src.at(done, 0), depth-done, whole*width)
		}
		if done := whole * width; done < columns {
			e.spreadCopies(s, by, dst[whole*panelStride:], panelStride, src.at(0, done), depth, columns-done)
		}
	default:
		e.spreadCopies(s, by, dst, panelStride, src, depth, columns)
	}
}

// spreadCopies is packRight for rows that must first be converted, or padded to whole panels and words.
func (e *engine[T]) spreadCopies(
	s *scratch, by *kernel.Multiplier[T], dst []T, panelStride int, src matrix, depth, columns int,
) {
	mark, stride := s.used, roundUp(columns, by.Width)
	steps := max(1, chunk/(stride*by.Depth))
	rows := take[T](s, steps*by.Depth*stride)
	clear(rows)
	for top := 0; top < depth; top += steps * by.Depth {
		height := min(steps*by.Depth, depth-top)
		for i := range height {
			e.prefetchRow(src, top+i+rowsAhead, depth, columns)
			e.loadInto(s, rows[i*stride:][:columns], src.row(top+i))
		}
		clear(rows[height*stride : roundUp(height, by.Depth)*stride])
		by.Spread(dst[top/by.Depth*by.Width:], panelStride, rows, stride, ceilDiv(height, by.Depth), stride/by.Width)
	}
	s.release(mark)
}

// prefetchRow starts fetching row i, if it is among so many. The hardware cannot guess where it begins.
func (e *engine[T]) prefetchRow(src matrix, i, rows, columns int) {
	if i < rows && src.holds(src.dtype) {
		e.Prefetch(src.row(i).bytes()[:columns*src.dtype.Size()])
	}
}
