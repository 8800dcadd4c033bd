package cpu

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/requant-project/requant/tensor"
)

// indices reads an [outer, n, inner] index view.
type indices struct {
	values  []int32
	strides [3]int
	limit   int
}

func indicesOf(index tensor.View, limit int) *indices {
	return &indices{elements[int32](flat(index)), [3]int(index.Strides), limit}
}

func (x *indices) at(o, j, i int) int {
	index := int(x.values[o*x.strides[0]+j*x.strides[1]+i*x.strides[2]])
	if index < 0 || index >= x.limit {
		panic(fmt.Errorf("index %d is out of range for an axis of length %d", index, x.limit))
	}
	return index
}

// span is how many of width neighbours on the inner axis are known to share an index.
func (x *indices) span(width int) int {
	if x.strides[2] == 0 {
		return width
	}
	return 1
}

func gather(t *team, dst, src, index tensor.View) {
	picks, inner, n := dst.Shape[1], dst.Shape[2], src.Shape[1]
	out, in, chosen := flat(dst), flat(src), indicesOf(index, n)
	span := chosen.span(inner)
	t.split(dst.Shape[0]*picks, inner, func(_ *scratch, from, to int) {
		for row := from; row < to; row++ {
			o, j := row/picks, row%picks
			for i := 0; i < inner; i += span {
				move(out.from(row*inner+i), in.from((o*n+chosen.at(o, j, i))*inner+i), span)
			}
		}
	})
}

func (e *engine[T]) scatterAdd(dst, src, index tensor.View) {
	picks, inner, n := src.Shape[1], src.Shape[2], dst.Shape[1]
	out, in, chosen := flat(dst), flat(src), indicesOf(index, n)
	maxWidth := chunk
	if !out.holds(e.native) {
		maxWidth = min(chunk, roundUp(ceilDiv(blockWords, n), band)) // bounds the copy made below
	}
	eachStrip(e.team, src.Shape[0], picks, inner, maxWidth, func(s *scratch, o, left, width int) {
		strip := matrix{out.from(o*n*inner + left), inner}
		stride := inner
		var totals []T
		if strip.holds(e.native) {
			totals = elements[T](strip.run)
		} else { // narrower sums are kept in T and rounded once
			totals, stride = take[T](s, n*width), width
			e.loadMatrix(s, totals, stride, strip, n, width)
		}
		mark := s.used
		for j := range picks {
			row := e.load(s, in.from((o*picks+j)*inner+left), width)
			if chosen.span(width) > 1 {
				target := totals[chosen.at(o, j, left)*stride:][:width]
				e.Binary[tensor.OpAdd](target, target, row)
			} else {
				for i, value := range row {
					totals[chosen.at(o, j, left+i)*stride+i] += value
				}
			}
			s.release(mark)
		}
		if !strip.holds(e.native) {
			for i := range n {
				e.storeFrom(s, strip.row(i), totals[i*stride:][:width])
			}
		}
	})
}

func (e *engine[T]) topK(dst, src tensor.View) {
	n, k := src.Shape[1], dst.Shape[1]
	out, in := elements[int32](flat(dst)), flat(src)
	e.eachRow(src, func(s *scratch, i int) {
		row := e.load(s, in.from(i*n), n)
		// Negation puts the largest first, and cmp.Compare puts NaN before it.
		rank := func(a, b int32) int { return cmp.Or(cmp.Compare(-row[a], -row[b]), cmp.Compare(a, b)) }
		// Candidates are collected and trimmed to the k best. The worst of those is the threshold for the rest.
		candidates, bar := take[int32](s, 2*k)[:0], int32(-1)
		for j := range int32(n) {
			if bar >= 0 && row[j] <= row[bar] {
				continue
			}
			if candidates = append(candidates, j); len(candidates) == 2*k {
				slices.SortFunc(candidates, rank)
				candidates, bar = candidates[:k], candidates[k-1]
			}
		}
		slices.SortFunc(candidates, rank)
		copy(out[i*k:][:k], candidates)
	})
}
