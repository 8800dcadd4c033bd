package cpu

import (
	"slices"

	"github.com/requant-project/requant/tensor"
)

// square is the side of the blocks in which a transposing copy keeps both sides in the cache.
const square = 64

func (e *engine[T]) convert(dst, src tensor.View) {
	w := newWalk(dst, src)
	across := slices.IndexFunc(w.axes[:w.rank], func(a axis) bool { return a.strides[1] == 1 })
	if across < 1 || w.origin[1].stride == 0 {
		w.visit(e.team, func(s *scratch, at *runs, n int) { e.convertRun(s, at[0], at[1], n) })
		return
	}
	// The two sides are contiguous along different axes.
	w.axes[1], w.axes[across] = w.axes[across], w.axes[1]
	rows, columns := w.axes[1].length, w.axes[0].length
	bands := ceilDiv(rows, square)
	e.team.split(w.count(2)*bands, min(rows, square)*columns, func(s *scratch, from, to int) {
		for i := from; i < to; i++ {
			w.seek(&s.at, 2, i/bands)
			out, in, top := matrix{s.at[0], w.axes[1].strides[0]}, matrix{s.at[1], 1}, i%bands*square
			for left := 0; left < columns; left += square {
				e.convertBlock(s, out.at(top, left), in.at(top, left), min(square, rows-top), min(square, columns-left))
				s.reset()
			}
		}
	})
}

func (e *engine[T]) convertRun(s *scratch, dst, src run, n int) {
	switch {
	case dst.holds(e.native):
		e.loadInto(s, elements[T](dst)[:n], src)
	case dst.dtype == src.dtype:
		move(dst, src, n)
	default:
		e.storeFrom(s, dst, e.load(s, src, n))
	}
}

func (e *engine[T]) convertBlock(s *scratch, dst, src matrix, rows, columns int) {
	switch {
	case dst.holds(e.native):
		e.loadMatrix(s, elements[T](dst.run), dst.rowStride, src, rows, columns)
	case dst.dtype == src.dtype: // widening would not keep the bits of a NaN
		for i := range rows {
			move(dst.row(i), src.row(i), columns)
		}
	default:
		block := take[T](s, rows*square)
		e.loadMatrix(s, block, square, src, rows, columns)
		for i := range rows {
			e.storeFrom(s, dst.row(i), block[i*square:][:columns])
		}
	}
}
