package cpu

import (
	"fmt"
	"testing"

	"github.com/requant-project/requant/tensor"
)

func (r *rig) naiveProduct(a, b tensor.View) []float64 {
	batch, m, k, n := a.Shape[0], a.Shape[1], a.Shape[2], b.Shape[2]
	left, right, product := r.values(a), r.values(b), make([]float64, batch*m*n)
	for row := range batch * m {
		for p, x := range left[row*k:][:k] {
			for j, y := range right[(row/m*k+p)*n:][:n] {
				product[row*n+j] += x * y
			}
		}
	}
	return product
}

// operand holds small integers, which make products exact, in a random layout.
func (r *rig) operand(dtype tensor.DType, batch, rows, columns int) tensor.View {
	transposed := r.random.IntN(2) == 0
	if transposed {
		rows, columns = columns, rows
	}
	step, padding := 1+r.random.IntN(5)/4, r.random.IntN(3)
	v := r.integers(dtype, -4, 5, batch, rows, columns*step+padding)
	v.Shape[2], v.Strides[2], v.Offset = columns, step, padding
	if r.random.IntN(4) == 0 {
		v.Strides[0] = 0
	}
	if transposed {
		return swapped(v)
	}
	return v
}

// Shapes are batch, m, k, n. They cross the edges of tiles, panels, blocks and tasks.
var productShapes = [][4]int{
	{1, 1, 1, 1}, {1, 1, 700, 130}, {3, 7, 33, 65}, {20, 13, 16, 17}, {1, 200, 70, 90},
	{1, 11, 2101, 70}, {2, 25, 1030, 150}, {1, 5, 530, 700}, {1, 300, 40, 1},
}

func TestMatMulIsExactOnIntegersInAnyLayout(t *testing.T) {
	eachLevel(t, func(t *testing.T, r *rig) {
		for _, shape := range productShapes {
			for _, dtypes := range [][2]tensor.DType{
				{tensor.F32, tensor.F32}, {tensor.F32, tensor.BF16}, {tensor.F32, tensor.F16},
				{tensor.BF16, tensor.BF16}, {tensor.F64, tensor.F64},
			} {
				for trial := range 4 {
					batch, m, k, n := shape[0], shape[1], shape[2], shape[3]
					a, b, dst := r.operand(dtypes[0], batch, m, k), r.operand(dtypes[1], batch, k, n), r.empty(dtypes[0], batch, m, n)
					r.MatMul(dst, a, b, tensor.Precision(min(trial, int(tensor.Mixed))))
					want := r.values(r.view(dst.DType, r.naiveProduct(a, b), dst.Shape...))
					r.expect(fmt.Sprint(shape, dtypes, a.Strides, b.Strides), dst, want, 0)
				}
			}
		}
	})
}

func TestMatMulSumsAcrossSlabs(t *testing.T) {
	const m, k, n = 4200, 2100, 3 // m*k/2 words exceed a slab
	r := newRig(t, Options{Level: Default().level})
	a, b, dst := r.integers(tensor.F32, -4, 5, 1, m, k), r.integers(tensor.BF16, -4, 5, 1, k, n), r.empty(tensor.F32, 1, m, n)
	want := r.naiveProduct(a, b)
	for _, precision := range []tensor.Precision{tensor.Exact, tensor.Fast} {
		r.MatMul(dst, a, b, precision)
		r.expect(fmt.Sprint("precision ", precision), dst, want, 0)
	}
}

func TestGramMatrixIsExactOnIntegers(t *testing.T) {
	eachLevel(t, func(t *testing.T, r *rig) {
		for _, shape := range [][2]int{{5, 3}, {70, 64}, {600, 135}, {30, 601}} {
			for _, x := range []tensor.View{r.integers(tensor.F32, -4, 5, 2, shape[0], shape[1]),
				r.operand(tensor.F32, 1, shape[0], shape[1])} {
				dst := r.empty(tensor.F32, x.Shape[0], shape[1], shape[1])
				r.MatMul(dst, swapped(x), x, tensor.Exact)
				r.expect(fmt.Sprint(shape), dst, r.naiveProduct(swapped(x), x), 0)
			}
		}
	})
}

func TestPackedMatMulIsExactOnIntegers(t *testing.T) {
	eachLevel(t, func(t *testing.T, r *rig) {
		for _, shape := range productShapes {
			m, k, n := shape[1], shape[2], shape[3]
			for trial := range 6 {
				backward, dtype := trial%2 == 0, []tensor.DType{tensor.F32, tensor.F32, tensor.F64}[trial/2]
				x, dst, stored := r.integers(dtype, -4, 5, 1, m, k), r.empty(dtype, 1, m, n), r.integers(tensor.BF16, -4, 5, 1,
					n, k)
				weight := swapped(stored)
				if backward {
					stored = contiguous(stored.Buffer, tensor.BF16, 1, k, n)
					weight = stored
				}
				r.PackedMatMul(only(dst), only(x), packed(stored), backward, tensor.Precision(trial/2%2))
				r.expect(fmt.Sprint(shape, trial), dst, r.naiveProduct(x, weight), 0)
			}
		}
	})
}

func TestMatMulReadsAnUnalignedWeight(t *testing.T) {
	eachLevel(t, func(t *testing.T, r *rig) {
		x, weight, dst := r.integers(tensor.F32, -4, 5, 1, 9, 128), r.integers(tensor.BF16, -4, 5, 1, 128,
			128), r.empty(tensor.F32, 1, 9, 128)
		odd := contiguous(&buffer{data: append([]byte{0}, bytesOf(weight)...)[1:]}, tensor.BF16, 1, 128, 128)
		r.MatMul(dst, x, odd, tensor.Fast)
		r.expect("backward", dst, r.naiveProduct(x, weight), 0)
		r.MatMul(dst, x, swapped(odd), tensor.Fast)
		r.expect("forward", dst, r.naiveProduct(x, swapped(weight)), 0)
	})
}
