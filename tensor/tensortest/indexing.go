package tensortest

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/requant-project/requant/tensor"
)

// descending orders values as the contract ranks them, with NaN first.
func descending(a, b float64) int { return cmp.Compare(-a, -b) }

// sometimesNaN draws coarse values, among which one in period is NaN.
func (r *rig) sometimesNaN(period int) source {
	return func(i int) float64 {
		if r.random.IntN(period) == 0 {
			return math.NaN()
		}
		return r.coarse(i)
	}
}

func testReduce(r *rig, dtype tensor.DType) {
	for _, shape := range [][]int{{1, 1, 1}, {3, 37, 1}, {1, 5003, 1}, {2, 5, 67}, {1, 300, 3}} {
		outer, n, inner := shape[0], shape[1], shape[2]
		for _, next := range []source{r.coarse, r.sometimesNaN(n), cycle(-inf), cycle(inf)} {
			src := r.input(dtype, shifted, next, shape...)
			column := func(i int) []float64 {
				return tabulate(n, func(j int) float64 { return src.at((i/inner*n+j)*inner + i%inner) })
			}
			first := func(pick func([]float64) float64) func([]float64) float64 {
				return func(values []float64) float64 {
					winner := pick(values)
					isWinner := func(v float64) bool { return cmp.Compare(v, winner) == 0 }
					return float64(slices.IndexFunc(values, isWinner))
				}
			}
			check := func(name string, op tensor.ReduceOp, result tensor.DType, plain func([]float64) float64) {
				dst := r.output(result, dense, outer, 1, inner)
				r.backend.Reduce(op, dst.View, src.View)
				r.expectExactly(fmt.Sprint(name, " of ", shape), dst, func(i int) float64 { return plain(column(i)) })
			}
			// Sums of coarse values are exact in F32 in any order, but not in 16 bits.
			check("sum", tensor.ReduceSum, dtype, func(values []float64) float64 { return sum(n, cycle(values...)) })
			check("min", tensor.ReduceMin, dtype, slices.Min)
			check("max", tensor.ReduceMax, dtype, slices.Max)
			check("argmin", tensor.ReduceArgMin, tensor.I32, first(slices.Min))
			check("argmax", tensor.ReduceArgMax, tensor.I32, first(slices.Max))
		}
	}
}

// lookups pair a table [outer, n, inner] with indices [outer, picks, inner].
var lookups = []struct {
	outer, n, picks, inner int
	index                  arrangement
}{
	{1, 1, 1, 1, dense}, {5, 301, 1, 1, dense}, {3, 4, 9, 5, transposed},
	{1, 11, 40, 67, alongAxis1}, {2, 3, 7, 33, alongAxis1}, {1, 3, 600, 1, stepped},
}

// tablePlace is where in a table of n slices the index at position i points.
func tablePlace(index array, n, i int) int {
	picks, inner := index.Shape[1], index.Shape[2]
	return (i/(picks*inner)*n+int(index.at(i)))*inner + i%inner
}

func testGather(r *rig, dtype tensor.DType) {
	for _, l := range lookups {
		src := r.input(dtype, shifted, r.anyOf(dtype), l.outer, l.n, l.inner)
		dst := r.output(dtype, dense, l.outer, l.picks, l.inner)
		index := r.input(tensor.I32, l.index, r.below(l.n), dst.Shape...)
		r.backend.Gather(dst.View, src.View, index.View)
		r.expectExactly(fmt.Sprint(l), dst, func(i int) float64 { return src.at(tablePlace(index, l.n, i)) })
	}
}

func testScatterAdd(r *rig, dtype tensor.DType) {
	// In F32 and F64 the result is that of adding in order, to the bit. 16-bit
	// terms are whole numbers, whose sums are exact wherever they are rounded.
	next := r.normal
	if dtype.Size() == 2 {
		next = func(int) float64 { return float64(r.random.IntN(3) - 1) }
	}
	for _, l := range lookups {
		dst := r.input(dtype, dense, next, l.outer, l.n, l.inner)
		src := r.input(dtype, shifted, next, l.outer, l.picks, l.inner)
		index := r.input(tensor.I32, l.index, r.below(l.n), src.Shape...)
		r.backend.ScatterAdd(dst.View, src.View, index.View)
		want := slices.Clone(dst.values)
		for i, term := range src.values {
			place := tablePlace(index, l.n, i)
			want[place] = rounded(dtype, want[place]+term)
		}
		r.expectExactly(fmt.Sprint(l), dst, cycle(want...))
	}
}

func testTopK(r *rig, dtype tensor.DType) {
	for _, size := range [][3]int{{1, 1, 1}, {5, 8, 8}, {3, 67, 2}, {2, 1300, 9}} {
		rows, n, k := size[0], size[1], size[2]
		for _, next := range []source{r.normal, r.sometimesNaN(n), cycle(-inf)} {
			src, dst := r.input(dtype, shifted, next, rows, n), r.output(tensor.I32, dense, rows, k)
			r.backend.TopK(dst.View, src.View)
			r.expectExactly(fmt.Sprint("of ", n), dst, func(i int) float64 {
				row, order := src.row(i/k), tabulate(n, func(j int) int { return j })
				slices.SortStableFunc(order, func(a, b int) int { return descending(row[a], row[b]) })
				return float64(order[i%k])
			})
		}
	}
}

func testIndexFault(t *testing.T, open Open) {
	ops := map[string]func(table, index *tensor.Tensor) *tensor.Tensor{
		"IndexSelect": func(table, index *tensor.Tensor) *tensor.Tensor { return table.IndexSelect(0, index) },
		"IndexAdd":    func(table, index *tensor.Tensor) *tensor.Tensor { return table.IndexAdd(0, index, table) },
		"NLL":         func(table, index *tensor.Tensor) *tensor.Tensor { return table.Categorical().NLL(index) },
	}
	for name, op := range ops {
		for _, stray := range []int32{-1, 3, math.MaxInt32} {
			d := tensor.NewDevice(open(t))
			err := d.Scope(func() error {
				op(d.Zeros(tensor.F32, 3, 3), tensor.FromSlice(d, []int32{0, stray, 2})).Float32s()
				return nil
			})
			if _, ok := errors.AsType[*tensor.Error](err); !ok {
				t.Errorf("%s with index %d of 3: got %v, want a fault", name, stray, err)
			}
			if d.LiveBuffers() != 0 {
				t.Errorf("%s left %d buffers after its fault", name, d.LiveBuffers())
			}
			_ = d.Close() // may repeat the fault
		}
	}
}
