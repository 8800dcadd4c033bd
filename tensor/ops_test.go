package tensor_test

import (
	"math"
	"slices"
	"testing"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/tensortest"
)

// The back-end suite's oracle shares the code that lays out views, so these values are written out.
func TestValues(t *testing.T) {
	d := newDevice(t)
	x, cube := counting(d, 2, 3), counting(d, 2, 2, 2)
	index := func(shape []int, values ...int32) *T { return tensor.FromSlice(d, values, shape...) }
	top, places := floats(d, 3, 9, 1, 9).TopK(3)
	chunks := counting(d, 5).Chunk(0, 4)
	for _, c := range []struct {
		name  string
		got   *T
		shape []int
		want  []float64
	}{
		{"Transpose", x.Transpose(0, -1), []int{3, 2}, []float64{0, 3, 1, 4, 2, 5}},
		{"Permute", cube.Permute(2, 0, 1), []int{2, 2, 2}, []float64{0, 2, 4, 6, 1, 3, 5, 7}},
		{"Reshape", x.Transpose(0, 1).Reshape(-1, 3), []int{2, 3}, []float64{0, 3, 1, 4, 2, 5}},
		{"Unsqueeze", x.Unsqueeze(-1), []int{2, 3, 1}, []float64{0, 1, 2, 3, 4, 5}},
		{"Narrow", x.Narrow(1, 1, 2), []int{2, 2}, []float64{1, 2, 4, 5}},
		{"Slice", counting(d, 9).Slice(0, 1, 8, 3), []int{3}, []float64{1, 4, 7}},
		{"Broadcast", floats(d, 1, 2).Unsqueeze(1).Broadcast(1, 2, 2), []int{1, 2, 2}, []float64{1, 1, 2, 2}},
		{"Cat", tensor.Cat(1, x, x.Narrow(1, 0, 1)), []int{2, 4}, []float64{0, 1, 2, 0, 3, 4, 5, 3}},
		{"Chunk", tensor.Cat(0, chunks[len(chunks)-1], chunks[1]), []int{3}, []float64{4, 2, 3}},
		{"Pad", floats(d, 7).Pad(0, 1, 2), []int{4}, []float64{0, 7, 0, 0}},
		{"Sub", x.Sub(floats(d, 1, 2, 4)), []int{2, 3}, []float64{-1, -1, -2, 2, 2, 1}},
		{"Scalars", floats(d, 7).SubScalar(1).DivScalar(4).AddScalar(1).MulScalar(2), []int{1}, []float64{5}},
		{"Clamp", x.Clamp(1, math.Inf(1)), []int{2, 3}, []float64{1, 1, 2, 3, 4, 5}},
		{"Greater", x.Greater(floats(d, 3)), []int{2, 3}, []float64{0, 0, 0, 0, 1, 1}},
		{"GreaterEqual", x.GreaterEqual(floats(d, 3)), []int{2, 3}, []float64{0, 0, 0, 1, 1, 1}},
		{"Where", tensor.Where(tensor.FromSlice(d, []bool{true, false}, 2, 1), x, floats(d, 9)), []int{2, 3},
			[]float64{0, 1, 2, 9, 9, 9}},
		{"Sum", cube.Sum(0, 2), []int{2}, []float64{10, 18}},
		{"Sum of a scalar", d.Full(tensor.F32, 3).Sum(), nil, []float64{3}},
		{"Mean", x.Mean(0), []int{3}, []float64{1.5, 2.5, 3.5}},
		{"Mean beyond F16's range", d.Full(tensor.F16, 1000, 100).Mean(), nil, []float64{1000}},
		{"Min", cube.Min(1), []int{2, 2}, []float64{0, 1, 4, 5}},
		{"Max", x.Max(), nil, []float64{5}},
		{"ArgMax", x.ArgMax(-1), []int{2}, []float64{2, 2}},
		{"ArgMin", x.Neg().ArgMin(0), []int{3}, []float64{1, 1, 1}},
		{"TopK", top, []int{3}, []float64{9, 9, 3}},
		{"TopK indices", places, []int{3}, []float64{1, 3, 0}},
		{"Gather", x.Gather(1, index([]int{2, 1}, 2, 0)), []int{2, 1}, []float64{2, 3}},
		{"IndexSelect", x.IndexSelect(1, index([]int{1, 2}, 2, 0)), []int{2, 1, 2}, []float64{2, 0, 5, 3}},
		{"ScatterAdd", x.ScatterAdd(0, index([]int{1, 3}, 1, 0, 1), d.Full(tensor.F32, 10, 1, 3)), []int{2, 3},
			[]float64{0, 11, 2, 13, 4, 15}},
		{"IndexAdd", x.IndexAdd(0, index(nil, 1, 1), x), []int{2, 3}, []float64{0, 1, 2, 6, 9, 12}},
		{"MatMul", x.MatMul(x.Transpose(0, 1)), []int{2, 2}, []float64{5, 14, 14, 50}},
		{"Cast", floats(d, -1.7, 2.9).Cast(tensor.I32), []int{2}, []float64{-1, 2}},
		{"I32", index(nil, 1<<24, 3).Add(index(nil, 1)).Sub(index(nil, 1<<24, 0)), []int{2}, []float64{1, 4}},
		{"Borrow", d.Borrow([]byte{0x80, 0x3f, 0x00, 0xc0}, tensor.BF16, 2), []int{2}, []float64{1, -2}},
		{"Attention with a scale", tensor.Attention(floats(d, 0, 1).Reshape(1, 2, 1, 1), floats(d, 0, 1).Reshape(1, 2, 1, 1),
			floats(d, 4, 8).Reshape(1, 2, 1, 1), tensor.AttentionOptions{Scale: math.Log(3)}), []int{1, 2, 1, 1},
			[]float64{4, 7}},
	} {
		expect(t, c.name, c.got, c.shape, c.want...)
	}
}

// Whether Reshape finds strides or copies, the elements keep their order.
func TestReshapeOfRandomViews(t *testing.T) {
	d, random := newDevice(t), seeded(1)
	for range 500 {
		scoped(t, d, func() {
			view := counting(d, 4, 1, 6, 2).Broadcast(4, 1+random.IntN(2), 6, 2).Permute(random.Perm(4)...)
			axis := random.IntN(4)
			view = view.Slice(axis, random.IntN(view.Dim(axis)), view.Dim(axis), 1+random.IntN(2))
			var shape []int
			for left := view.Len(); left > 1; {
				if length := 1 + random.IntN(left); left%length == 0 {
					shape, left = append(shape, length), left/length
				}
			}
			if got := view.Reshape(shape...).Float32s(); !slices.Equal(got, view.Float32s()) {
				t.Fatalf("%v as %v: got %v, want %v", view, shape, got, view.Float32s())
			}
		})
	}
}

func TestPermuteBeyondMaxRank(t *testing.T) {
	got := counting(newDevice(t), 2, 2, 2, 2, 2, 2, 2, 2).Permute(7, 6, 5, 4, 3, 2, 1, 0).Int32s()
	for i, value := range got {
		var reversed int32
		for bit := range 8 {
			reversed |= int32(i>>bit&1) << (7 - bit)
		}
		if value != reversed {
			t.Fatalf("element %d is %d, want %d", i, value, reversed)
		}
	}
}

func TestRandomTensors(t *testing.T) {
	d := newDevice(t)
	normal, uniform := d.Normal(seeded(1), tensor.F32, 100, 100), d.Uniform(seeded(1), tensor.BF16, 100, 100).Cast(tensor.F32)
	moments := []float64{normal.Mean().Item(), normal.Mul(normal).Mean().Item(), uniform.Mean().Item(),
		uniform.Min().Item(), uniform.Max().Item()}
	if err := tensortest.Compare(moments, []float64{0, 1, 0.5, 0, 1}, 0.04); err != nil {
		t.Error(err)
	}
	if !slices.Equal(normal.Float32s(), d.Normal(seeded(1), tensor.F64, 100, 100).Float32s()) {
		t.Error("one seed gave different values in F32 and F64")
	}
}

func TestUnpackRows(t *testing.T) {
	packed, want := tensortest.FakePacked(tensor.BF16, 5, 7), make([]float32, 2*7)
	packed.Decode(want, 3*7)
	got := newDevice(t).BorrowPacked(packed).Unpack(3, 2)
	if got.String() != "F32[2 7]" || !slices.Equal(got.Float32s(), want) {
		t.Errorf("got %v %v, want %v", got, got.Float32s(), want)
	}
}
