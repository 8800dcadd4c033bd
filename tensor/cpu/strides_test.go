package cpu

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/requant-project/requant/tensor"
)

// scrambled holds small integers, with its axes stored in a random order and padded.
func (r *rig) scrambled(dtype tensor.DType, shape []int) tensor.View {
	strides, size := make([]int, len(shape)), 1
	for _, axis := range r.random.Perm(len(shape)) {
		strides[axis], size = size, size*(shape[axis]+r.random.IntN(2))
	}
	v := r.integers(dtype, -60, 60, size)
	v.Shape, v.Strides = shape, strides
	return v
}

// picked reads a view by its strides, without the walk that is under test.
func (r *rig) picked(v tensor.View) []float64 {
	all := r.values(contiguous(v.Buffer, v.DType, len(v.Buffer.(*buffer).data)/v.DType.Size()))
	values := make([]float64, count(v))
	for i := range values {
		at, rest := 0, i
		for axis, length := range slices.Backward(v.Shape) {
			at, rest = at+rest%length*v.Strides[axis], rest/length
		}
		values[i] = all[at]
	}
	return values
}

// The shapes are large enough that tasks and chunks end in the middle of rows.
func TestElementwiseFollowsStridesAcrossTasks(t *testing.T) {
	dtypes := []tensor.DType{tensor.F32, tensor.BF16, tensor.F16, tensor.F64, tensor.I32}
	r := newRig(t, Options{Threads: 3, Level: Default().level})
	for trial := range 45 {
		shape := [][]int{{3, 130, 101}, {2, 7, 2500}, {11, 17, 5, 37}}[trial%3]
		dtype := dtypes[trial%len(dtypes)]
		a, b, sum := r.scrambled(dtype, shape), r.scrambled(dtype, shape), r.scrambled(dtype, shape)
		converted := r.scrambled(dtypes[r.random.IntN(len(dtypes))], shape)
		b.Strides[r.random.IntN(len(shape))] = 0
		r.Binary(tensor.OpAdd, sum, a, b)
		r.Copy(converted, sum)
		want := r.picked(a)
		for i, value := range r.picked(b) {
			want[i] += value
		}
		if !slices.Equal(r.picked(converted), want) {
			t.Fatalf("%s to %s, strides %v + %v = %v to %v", dtype, converted.DType, a.Strides, b.Strides, sum.Strides,
				converted.Strides)
		}
	}
}

func TestLongColumnsReduce(t *testing.T) {
	const rows, columns = 3*sumBlock + 5, 150
	eachLevel(t, func(t *testing.T, r *rig) {
		x := r.integers(tensor.F32, -50, 50, 1, rows, columns)
		sums, winners, values := make([]float64, columns), make([]float64, columns), r.values(x)
		for i, value := range values {
			j := i % columns
			sums[j] += value
			if value > values[int(winners[j])*columns+j] {
				winners[j] = float64(i / columns)
			}
		}
		sum, argMax := r.empty(tensor.F32, 1, 1, columns), r.empty(tensor.I32, 1, 1, columns)
		r.Reduce(tensor.ReduceSum, sum, x)
		r.Reduce(tensor.ReduceArgMax, argMax, x)
		r.expect("sum", sum, sums, 0)
		r.expect("argmax", argMax, winners, 0)
	})
}

func TestF64RoundsOnceTo16Bits(t *testing.T) {
	r := newRig(t, Options{})
	for dtype, ulp := range map[tensor.DType]float64{tensor.BF16: 0x1p-7, tensor.F16: 0x1p-10} {
		// In F32 these would become ties, and then round the wrong way.
		justOver, justUnder := math.Nextafter(1+ulp/2, 2), math.Nextafter(1+3*ulp/2, 0)
		r.expect(fmt.Sprint(dtype), r.view(dtype, []float64{justOver, -justUnder}, 2), []float64{1 + ulp, -1 - ulp}, 0)
	}
}
