package cpu

import (
	"slices"

	"github.com/requant-project/requant/tensor"
)

const maxOperands = 4

// runs holds one run for each operand of an elementwise operation, the destination first.
type runs [maxOperands]run

// axis is a length and each operand's stride along it.
type axis struct {
	length  int
	strides [maxOperands]int
}

// walk visits views of one shape together.
type walk struct {
	origin runs
	axes   [tensor.MaxRank]axis // innermost first
	rank   int
}

// newWalk orders the axes as the destination lies in memory and merges those that it can.
func newWalk(views ...tensor.View) *walk {
	w := &walk{}
	axes := w.axes[:0]
	for i, length := range slices.Backward(views[0].Shape) {
		if length == 1 {
			continue
		}
		next := axis{length: length}
		for operand, v := range views {
			next.strides[operand] = v.Strides[i]
		}
		axes = append(axes, next)
	}
	if len(axes) == 0 {
		axes = append(axes, axis{1, [maxOperands]int{1, 1, 1, 1}})
	}
	slices.SortStableFunc(axes, func(a, b axis) int { return a.strides[0] - b.strides[0] })
	w.rank = 1
	for _, next := range axes[1:] {
		if inner := &w.axes[w.rank-1]; inner.continuedBy(next) {
			inner.length *= next.length
		} else {
			w.axes[w.rank] = next
			w.rank++
		}
	}
	for operand, v := range views {
		w.origin[operand] = flat(v)
		w.origin[operand].stride = w.axes[0].strides[operand]
	}
	return w
}

func (a *axis) continuedBy(outer axis) bool {
	for operand, stride := range a.strides {
		if outer.strides[operand] != stride*a.length {
			return false
		}
	}
	return true
}

// count is the number of positions along the axes from first outwards.
func (w *walk) count(first int) int {
	n := 1
	for _, a := range w.axes[first:w.rank] {
		n *= a.length
	}
	return n
}

// seek points at to a position, counted along the axes from first outwards.
func (w *walk) seek(at *runs, first, position int) {
	*at = w.origin
	for i := first; position > 0; i++ {
		a := &w.axes[i]
		index := position % a.length
		position /= a.length
		for operand := range at {
			at[operand].first += index * a.strides[operand]
		}
	}
}

// visit calls work on every element, in runs of at most a chunk.
func (w *walk) visit(t *team, work func(s *scratch, at *runs, n int)) {
	t.split(w.count(0), 1, func(s *scratch, from, to int) {
		across, down := &w.axes[0], &w.axes[1]
		for from < to {
			w.seek(&s.at, 0, from)
			n, rows := min(chunk, across.length-from%across.length, to-from), 1
			if n == across.length && w.rank > 1 { // short rows follow each other without a seek
				rows = min(down.length-from/n%down.length, (to-from)/n)
			}
			for range rows {
				work(s, &s.at, n)
				s.reset()
				for operand := range s.at {
					s.at[operand].first += down.strides[operand]
				}
			}
			from += rows * n
		}
	})
}
