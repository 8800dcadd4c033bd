package tensortest

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/requant-project/requant/tensor"
)

// arrangement is how a view lies in its buffer.
type arrangement string

const (
	dense      arrangement = "dense"
	shifted    arrangement = "shifted"    // dense, at an offset that no vector is aligned to
	transposed arrangement = "transposed" // the last two axes swapped
	padded     arrangement = "padded"     // gaps between rows
	stepped    arrangement = "stepped"    // gaps between elements too
	sameRows   arrangement = "same rows"  // zero strides on all axes but the last
	flatRows   arrangement = "flat rows"  // a zero stride on the last axis
	alongAxis1 arrangement = "along axis 1"
)

// margin is how many elements lie on each side of a view, to catch stray accesses.
const margin = 64

func (how arrangement) view(dtype tensor.DType, shape []int) (view tensor.View, span int) {
	view = tensor.View{DType: dtype, Offset: margin, Shape: shape, Strides: make([]int, len(shape))}
	if how == shifted {
		view.Offset++
	}
	last := len(shape) - 1
	order := tabulate(len(shape), func(i int) int { return last - i })
	if how == transposed && len(shape) > 1 {
		order[0], order[1] = order[1], order[0]
	}
	span = 1
	if how == stepped {
		span = 2
	}
	for _, axis := range order {
		if how == sameRows && axis != last || how == flatRows && axis == last || how == alongAxis1 && axis != 1 {
			continue
		}
		view.Strides[axis] = span
		span *= shape[axis]
		if how == padded || how == stepped {
			span += 3
		}
	}
	return view, view.Offset + span + margin
}

// array is a view on a back end, with the host's record of what was put there.
type array struct {
	tensor.View
	values []float64 // row-major
	places []int     // the byte at which each value lies
	image  []byte    // the whole buffer
}

// rig calls a back end's kernels directly.
type rig struct {
	*testing.T
	backend tensor.Backend
	random  *rand.Rand
	buffers []tensor.Buffer
}

func newRig(t *testing.T, backend tensor.Backend) *rig {
	return &rig{T: t, backend: backend, random: rand.New(rand.NewPCG(1, 2))}
}

func (r *rig) free() {
	for _, buffer := range r.buffers {
		r.backend.Free(buffer)
	}
}

func (r *rig) own(buffer tensor.Buffer, err error) tensor.Buffer {
	r.Helper()
	succeed(r, err)
	r.buffers = append(r.buffers, buffer)
	return buffer
}

// source gives the element at a row-major position.
type source = func(i int) float64

func (r *rig) normal(int) float64 { return r.random.NormFloat64() }

// below draws whole numbers from zero up to limit.
func (r *rig) below(limit int) source {
	return func(int) float64 { return float64(r.random.IntN(limit)) }
}

// coarse draws values that every float dtype holds exactly, so ties are common.
func (r *rig) coarse(int) float64 { return float64(r.random.IntN(33)-16) / 8 }

// anyOf draws typical values of a dtype.
func (r *rig) anyOf(dtype tensor.DType) source {
	switch dtype {
	case tensor.Bool:
		return r.below(2)
	case tensor.I32:
		return func(int) float64 { return float64(r.random.IntN(41) - 20) }
	}
	return r.normal
}

func cycle(values ...float64) source { return func(i int) float64 { return values[i%len(values)] } }

// layOut builds an array on the host. All its other bytes are 0xff, which is NaN in every float dtype.
func layOut(dtype tensor.DType, how arrangement, next source, shape []int) array {
	view, span := how.view(dtype, shape)
	a := array{View: view, image: bytes.Repeat([]byte{0xff}, span*dtype.Size())}
	a.places = tabulate(count(shape), func(i int) int {
		place := view.Offset
		for axis, length := range slices.Backward(shape) {
			place += i % length * view.Strides[axis]
			i /= length
		}
		return place * dtype.Size()
	})
	if next != nil {
		for i, place := range a.places {
			encode(a.image[place:], dtype, next(i))
		}
	}
	a.values = a.decode(a.image)
	return a
}

func (a array) decode(image []byte) []float64 {
	return tabulate(len(a.places), func(i int) float64 { return decode(image[a.places[i]:], a.DType) })
}

func (a array) whole() tensor.View {
	return tensor.View{Buffer: a.Buffer, DType: a.DType, Shape: []int{len(a.image) / a.DType.Size()}, Strides: []int{1}}
}

func (r *rig) input(dtype tensor.DType, how arrangement, next source, shape ...int) array {
	a := layOut(dtype, how, next, shape)
	a.Buffer = r.own(r.backend.Alloc(len(a.image)))
	r.backend.Write(a.whole(), a.image)
	return a
}

func (r *rig) output(dtype tensor.DType, how arrangement, shape ...int) array {
	return r.input(dtype, how, nil, shape...)
}

// read returns an array's present values, and fails if anything around them has changed.
func (r *rig) read(what string, a array) []float64 {
	r.Helper()
	image := make([]byte, len(a.image))
	succeed(r, r.backend.Read(image, a.whole()))
	values := a.decode(image)
	for _, place := range a.places {
		copy(image[place:place+a.DType.Size()], a.image[place:])
	}
	if !bytes.Equal(image, a.image) {
		r.Errorf("%s: wrote outside its view", what)
	}
	return values
}

// expect compares a result with want, within its dtype's tolerance.
func (r *rig) expect(what string, got array, want source) {
	r.Helper()
	r.expectWithin(what, got, want, tolerance(got.DType))
}

func (r *rig) expectWithin(what string, got array, want source, tolerance float64) {
	r.Helper()
	what = fmt.Sprint(what, " into ", got.Shape)
	if err := Compare(r.read(what, got), tabulate(len(got.places), want), tolerance); err != nil {
		r.Errorf("%s: %v", what, err)
	}
}

// expectExactly wants each value rounded to the result's dtype, and NaN just where want is NaN.
func (r *rig) expectExactly(what string, got array, want source) {
	r.Helper()
	what = fmt.Sprint(what, " into ", got.Shape)
	for i, value := range r.read(what, got) {
		if wanted := rounded(got.DType, want(i)); value != wanted && (!math.IsNaN(value) || !math.IsNaN(wanted)) {
			r.Errorf("%s: element %d is %g, want %g", what, i, value, wanted)
			return
		}
	}
}

func (a array) at(i int) float64 { return a.values[i] }

func (a array) row(i int) []float64 {
	width := a.Shape[len(a.Shape)-1]
	return a.values[i*width : (i+1)*width]
}
