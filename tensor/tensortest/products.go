package tensortest

import (
	"fmt"

	"github.com/requant-project/requant/tensor"
)

var products = []struct {
	batch, m, k, n int
	a, b           arrangement
}{
	{1, 1, 1, 1, dense, dense},
	{1, 1, 131, 35, dense, transposed},
	{1, 37, 67, 1, shifted, shifted},
	{1, 16, 64, 64, dense, transposed},
	{1, 29, 75, 70, dense, dense},
	{1, 131, 9, 67, transposed, dense},
	{1, 7, 1100, 9, padded, transposed},
	{3, 5, 33, 17, transposed, transposed},
	{2, 13, 7, 19, padded, padded},
	{2, 6, 5, 7, stepped, stepped},
	{2, 4, 9, 3, sameRows, flatRows},
}

// variant is one way to run a product.
type variant struct {
	name      string
	precision tensor.Precision
	left      source
	tolerance float64
}

// variants include a Fast product whose left operand no dtype would round. It
// must be as accurate as an Exact one, since the right operand is never rounded.
func (r *rig) variants(dtype tensor.DType) []variant {
	variants := []variant{
		{"Exact", tensor.Exact, r.normal, tolerance(dtype)},
		{"Fast", tensor.Fast, r.normal, fastTolerance},
		{"Fast with a coarse left operand", tensor.Fast, r.coarse, tolerance(dtype)},
		{"Mixed", tensor.Mixed, r.normal, fastTolerance},
	}
	if dtype == tensor.F32 {
		huge := func(i int) float64 { return 0x1p20 * r.coarse(i) }
		variants = append(variants, variant{"Fast beyond the range of F16", tensor.Fast, huge, fastTolerance})
	}
	return variants
}

func testMatMul(r *rig, weightType tensor.DType) {
	leftTypes := []tensor.DType{weightType}
	if weightType.Size() == 2 {
		leftTypes = append(leftTypes, tensor.F32)
	}
	for _, dtype := range leftTypes {
		for _, p := range products {
			b := r.input(weightType, p.b, r.normal, p.batch, p.k, p.n)
			for _, variant := range r.variants(dtype) {
				a, dst := r.input(dtype, p.a, variant.left, p.batch, p.m, p.k), r.output(dtype, dense, p.batch, p.m, p.n)
				r.backend.MatMul(dst.View, a.View, b.View, variant.precision)
				r.expectWithin(fmt.Sprint(variant.name, " ", dtype, p), dst, func(i int) float64 {
					row, matrix := a.row(i/p.n), b.values[i/(p.m*p.n)*p.k*p.n:]
					return sum(p.k, func(j int) float64 { return row[j] * matrix[j*p.n+i%p.n] })
				}, variant.tolerance)
			}
		}
	}
}

func decodeAll(w tensor.Packed) []float64 {
	values := make([]float32, count(w.Shape()))
	w.Decode(values, 0)
	return tabulate(len(values), func(i int) float64 { return float64(values[i]) })
}

func testPacked(r *rig, dtype tensor.DType, weights []tensor.Packed) {
	if len(weights) == 0 {
		r.Fatal("Run needs at least one packed weight that the back end can hold")
	}
	for _, w := range weights {
		name := fmt.Sprintf("%T %v%v", w, w.DType(), w.Shape())
		buffer, values := r.own(r.backend.BorrowPacked(w)), decodeAll(w)
		if dtype == tensor.F32 {
			for _, run := range [][2]int{{0, len(values)}, {len(values) / 3, len(values)/2 + 1}, {len(values) - 1, 1}} {
				dst := r.output(dtype, shifted, run[1])
				r.backend.Unpack(dst.View, buffer, run[0])
				r.expectExactly(fmt.Sprint("Unpack of ", name, run), dst, cycle(values[run[0]:]...))
			}
		}
		for _, backward := range []bool{false, true} {
			n, k := w.Shape()[0], w.Shape()[1]
			columnStride, termStride := k, 1
			if backward {
				n, k, columnStride, termStride = k, n, 1, k
			}
			for _, m := range []int{1, 15} {
				for _, variant := range r.variants(dtype) {
					x, dst := r.input(dtype, dense, variant.left, m, k), r.output(dtype, dense, m, n)
					r.backend.PackedMatMul(dst.View, x.View, buffer, backward, variant.precision)
					label := fmt.Sprint(variant.name, " by ", name, " backward=", backward)
					r.expectWithin(label, dst, func(i int) float64 {
						row := x.row(i / n)
						return sum(k, func(j int) float64 { return row[j] * values[i%n*columnStride+j*termStride] })
					}, variant.tolerance)
				}
			}
		}
	}
}

// FakePacked is a packed weight of seeded values, for back ends that take any tensor.Packed.
func FakePacked(dtype tensor.DType, outputs, inputs int) tensor.Packed {
	return fakePacked{dtype, outputs, inputs}
}

type fakePacked struct {
	dtype           tensor.DType
	outputs, inputs int
}

func (w fakePacked) Shape() []int        { return []int{w.outputs, w.inputs} }
func (w fakePacked) DType() tensor.DType { return w.dtype }

func (w fakePacked) Decode(dst []float32, first int) {
	for i := range dst {
		position := uint32(first + i + 1)
		dst[i] = float32(rounded(w.dtype, float64(int32(position*position*2654435761))/(1<<31)))
	}
}
