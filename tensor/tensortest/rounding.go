package tensortest

import (
	"cmp"
	"math"
	"slices"

	"github.com/requant-project/requant/tensor"
)

// panelShapes are [rows, columns] on both sides of a tile's width and of a full panel.
var panelShapes = [][2]int{{1, 1}, {5, 5}, {7, 83}, {tensor.PanelRows, tensor.PanelRows + 70}}

// unevenLevels are exact in few bits, as are their midpoints.
var unevenLevels = tensor.Levels{-2, 0, 1, 1.5, 3, 4, 4.5, 5, 7, 8, 9.5, 10, 12, 13, 15, 19}

func testRounding(r *rig, _ tensor.DType) {
	for _, shape := range panelShapes {
		testAddGram(r, shape[1], 3*shape[0])
		testCholeskyPanel(r, shape[0], shape[1])
	}
	for _, levels := range []*tensor.Levels{nil, &unevenLevels} {
		for _, shape := range panelShapes {
			testRoundPanel(r, levels, shape[0], shape[1])
			testSnap(r, levels, shape[0]*shape[1])
		}
		testRoundGroup(r, levels, 2, 1, tensor.CandidateMultiple)
		testRoundGroup(r, levels, 6, 37, 3*tensor.CandidateMultiple)
		testRoundGroup(r, levels, tensor.PanelRows, 3, 2*tensor.CandidateMultiple)
		testGridErrors(r, levels, 1, 1, 1, 1)
		testGridErrors(r, levels, 3, 2, 32, 531)
	}

	indefinite, dst := r.input(tensor.F32, dense, cycle(1, 2, 2, 1), 2, 2), r.output(tensor.F32, dense, 2, 2)
	zeros := r.input(tensor.F32, dense, cycle(0), 2, 2)
	r.backend.CholeskyPanel(dst.View, indefinite.View, zeros.View, r.input(tensor.F32, dense, cycle(0), 2).View)
	r.expectExactly("CholeskyPanel", dst, cycle(1, 2, 0, math.NaN()))
}

func testAddGram(r *rig, n, depth int) {
	x := r.input(tensor.BF16, dense, r.normal, n, depth)
	total := r.input(tensor.F32, dense, func(i int) float64 { return float64(i/n+i%n) / 8 }, n, n)
	r.backend.AddGram(total.View, x.View)
	r.expect("AddGram", total, func(i int) float64 {
		return total.at(i) + sum(depth, func(k int) float64 { return x.row(i / n)[k] * x.row(i % n)[k] })
	})
}

// upperRows draws the first rows of a well-conditioned upper triangular matrix, from values that add up exactly.
func (r *rig) upperRows(rows, n int) array {
	return r.input(tensor.F32, dense, func(i int) float64 {
		switch row, column := i/n, i%n; {
		case column < row:
			return 0
		case column == row:
			return float64(int(2) << (row % 2))
		}
		return r.coarse(i) / 16
	}, rows, n)
}

func testCholeskyPanel(r *rig, rows, n int) {
	want, dst := r.upperRows(rows, n), r.output(tensor.F32, padded, rows, n)
	explained, ridge := r.input(tensor.F32, shifted, r.coarse, rows, n), r.input(tensor.F32, shifted, r.coarse, rows)
	src := r.input(tensor.F32, stepped, func(i int) float64 {
		value := explained.at(i) + sum(rows, func(k int) float64 { return want.row(k)[i/n] * want.row(k)[i%n] })
		if i/n == i%n {
			value -= ridge.at(i / n)
		}
		return value
	}, rows, n)
	r.backend.CholeskyPanel(dst.View, src.View, explained.View, ridge.View)
	r.expect("CholeskyPanel", dst, want.at)
}

// grids draws steps that are powers of two. With coarse weights all arithmetic is then exact, ties included.
func (r *rig) grids(shape ...int) (step, zero array) {
	return r.input(tensor.F32, shifted, func(int) float64 { return 1 / float64(int(2)<<r.random.IntN(3)) }, shape...),
		r.input(tensor.F32, dense, r.below(tensor.GridTop+1), shape...)
}

func nearest(x, step, zero float64, levels *tensor.Levels) float64 {
	if levels == nil {
		return (min(max(math.RoundToEven(x/step)+zero, 0), tensor.GridTop) - zero) * step
	}
	distance := func(level float32) float64 { return math.Abs(x/step + zero - float64(level)) }
	level := slices.MinFunc(levels[:], func(a, b float32) int { return cmp.Compare(distance(a), distance(b)) })
	return (float64(level) - zero) * step
}

func testSnap(r *rig, levels *tensor.Levels, n int) {
	x := r.input(tensor.F32, shifted, func(int) float64 { return float64(r.random.IntN(100))/4 - 4 }, n)
	dst := r.output(tensor.F32, shifted, n)
	r.backend.Snap(dst.View, x.View, levels)
	r.expect("Snap", dst, func(i int) float64 { return nearest(x.at(i), 1, 0, levels) })

	packed := r.output(tensor.I32, shifted, (n+tensor.CodesPerWord-1)/tensor.CodesPerWord)
	r.backend.PackCodes(packed.View, x.View, levels)
	r.expectExactly("PackCodes", packed, func(word int) float64 {
		var bits int32
		for i := word * tensor.CodesPerWord; i < min(n, (word+1)*tensor.CodesPerWord); i++ {
			code := int(nearest(x.at(i), 1, 0, levels))
			if levels != nil {
				code = slices.Index(levels[:], float32(nearest(x.at(i), 1, 0, levels)))
			}
			bits |= int32(code) << (4 * (i % tensor.CodesPerWord))
		}
		return float64(bits)
	})
}

func testRoundPanel(r *rig, levels *tensor.Levels, rows, n int) {
	w, carried := r.input(tensor.F32, shifted, r.coarse, rows, n), r.input(tensor.F32, dense, r.coarse, rows, n)
	factor, dst := r.upperRows(rows, rows), r.output(tensor.F32, shifted, rows, n)
	step, zero := r.grids(rows, n)
	want := make([]float64, rows*n)
	for i := len(want) - 1; i >= 0; i-- {
		row := i / n
		shift := carried.at(i) + sum(rows-row-1, func(k int) float64 {
			return factor.row(row)[row+1+k] * want[i+(k+1)*n]
		})
		want[i] = w.at(i) - nearest(w.at(i)+shift/factor.row(row)[row], step.at(i), zero.at(i), levels)
	}
	r.backend.RoundPanel(dst.View, w.View, carried.View, factor.View, step.View, zero.View, levels)
	r.expectExactly("RoundPanel", dst, cycle(want...))
}

func testRoundGroup(r *rig, levels *tensor.Levels, rows, n, candidates int) {
	w, carried := r.input(tensor.F32, shifted, r.coarse, rows, n), r.input(tensor.F32, dense, r.coarse, rows, n)
	factor := r.upperRows(rows, rows)
	step, zero := r.grids(n, candidates)
	want, best := make([]float64, rows*n), make([]float64, n)
	for column := range n {
		least := math.Inf(1)
		for k := range candidates {
			errors, loss := make([]float64, rows), 0.0
			for j := rows - 1; j >= 0; j-- {
				upper, weight := factor.row(j), w.row(j)[column]
				shift := carried.row(j)[column] + sum(rows, func(i int) float64 { return upper[i] * errors[i] })
				errors[j] = weight - nearest(weight+shift/upper[j], step.row(column)[k], zero.row(column)[k], levels)
				residual := upper[j]*errors[j] + shift
				loss += residual * residual
			}
			if loss < least {
				least, best[column] = loss, float64(k)
				for j, err := range errors {
					want[j*n+column] = err
				}
			}
		}
	}
	dst, chosen := r.output(tensor.F32, shifted, rows, n), r.output(tensor.I32, shifted, n)
	r.backend.RoundGroup(dst.View, chosen.View, w.View, carried.View, factor.View, step.View, zero.View, levels)
	r.expectExactly("RoundGroup", dst, cycle(want...))
	r.expectExactly("RoundGroup's choice", chosen, cycle(best...))
}

func testGridErrors(r *rig, levels *tensor.Levels, candidates, groups, size, n int) {
	w := r.input(tensor.F32, shifted, r.coarse, groups, size, n)
	importance := r.input(tensor.F32, dense, r.below(5), groups, size)
	step, zero := r.grids(candidates, groups, n)
	dst := r.output(tensor.F32, shifted, candidates, groups, n)
	r.backend.GridErrors(dst.View, w.View, importance.View, step.View, zero.View, levels)
	r.expectExactly("GridErrors", dst, func(i int) float64 {
		first := i / n % groups * size
		return sum(size, func(j int) float64 {
			x := w.row(first + j)[i%n]
			miss := x - nearest(x, step.at(i), zero.at(i), levels)
			return importance.at(first+j) * miss * miss
		})
	})
}
