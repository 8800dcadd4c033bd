package cpu

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
)

// rig is a back end with seeded helpers to make and read views.
type rig struct {
	*Backend
	tb     testing.TB
	random *rand.Rand
}

func newRig(tb testing.TB, options Options) *rig {
	r := &rig{New(options), tb, rand.New(rand.NewPCG(1, 2))}
	tb.Cleanup(func() {
		if err := r.Close(); err != nil {
			tb.Error(err)
		}
	})
	return r
}

func eachLevel(t *testing.T, test func(t *testing.T, r *rig)) {
	for _, level := range simd.Levels() {
		t.Run(level.String(), func(t *testing.T) { test(t, newRig(t, Options{Threads: 3, Level: level})) })
	}
}

func contiguous(handle tensor.Buffer, dtype tensor.DType, shape ...int) tensor.View {
	v := tensor.View{Buffer: handle, DType: dtype, Shape: shape, Strides: make([]int, len(shape))}
	stride := 1
	for i, length := range slices.Backward(shape) {
		v.Strides[i], stride = stride, stride*length
	}
	return v
}

// empty returns a view full of NaNs, so that an element left unwritten shows.
func (r *rig) empty(dtype tensor.DType, shape ...int) tensor.View {
	v := contiguous(nil, dtype, shape...)
	handle, err := r.Alloc(count(v) * dtype.Size())
	if err != nil {
		r.tb.Fatal(err)
	}
	v.Buffer = handle
	r.Fill(v, math.NaN())
	return v
}

func (r *rig) view(dtype tensor.DType, values []float64, shape ...int) tensor.View {
	v := r.empty(dtype, shape...)
	r.Copy(v, contiguous(&buffer{data: reinterpret[byte](values)}, tensor.F64, shape...))
	return v
}

// generated repeats a prime number of draws, which keeps large views quick to make.
func (r *rig) generated(dtype tensor.DType, draw func() float64, shape ...int) tensor.View {
	v := r.empty(dtype, shape...)
	values := make([]float64, min(count(v), 200_003))
	for i := range values {
		values[i] = draw()
	}
	period := bytesOf(r.view(dtype, values, len(values)))
	for rest := bytesOf(v); len(rest) > 0; {
		rest = rest[copy(rest, period):]
	}
	return v
}

func (r *rig) normal(dtype tensor.DType, shape ...int) tensor.View {
	return r.generated(dtype, r.random.NormFloat64, shape...)
}

// integers draws from [low, high).
func (r *rig) integers(dtype tensor.DType, low, high int, shape ...int) tensor.View {
	return r.generated(dtype, func() float64 { return float64(low + r.random.IntN(high-low)) }, shape...)
}

func (r *rig) values(v tensor.View) []float64 {
	values := make([]float64, count(v))
	r.Copy(contiguous(&buffer{data: reinterpret[byte](values)}, tensor.F64, v.Shape...), v)
	if err := r.Sync(); err != nil {
		r.tb.Fatal(err)
	}
	return values
}

func (r *rig) expect(name string, got tensor.View, want []float64, tolerance float64) {
	r.tb.Helper()
	for i, value := range r.values(got) {
		if !(math.Abs(value-want[i]) <= tolerance) {
			r.tb.Fatalf("%s: element %d is %g, want %g", name, i, value, want[i])
		}
	}
}

// swapped exchanges the last two axes.
func swapped(v tensor.View) tensor.View {
	v.Shape, v.Strides = slices.Clone(v.Shape), slices.Clone(v.Strides)
	slices.Reverse(v.Shape[len(v.Shape)-2:])
	slices.Reverse(v.Strides[len(v.Strides)-2:])
	return v
}

// storedWeight is a tensor.Packed that holds BF16 values.
type storedWeight struct {
	shape []int
	data  []byte
}

func (w *storedWeight) Shape() []int        { return w.shape }
func (w *storedWeight) DType() tensor.DType { return tensor.BF16 }
func (w *storedWeight) Decode(dst []float32, first int) {
	simd.Best.WidenBF16(dst, w.data[2*first:])
}

// packed wraps a contiguous BF16 view of [1, outputs, inputs].
func packed(v tensor.View) tensor.Buffer {
	return &buffer{packed: &storedWeight{v.Shape[1:], bytesOf(v)}}
}

// only drops a leading axis of length one.
func only(v tensor.View) tensor.View {
	v.Shape, v.Strides = v.Shape[1:], v.Strides[1:]
	return v
}
