package cpu

import (
	"math"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu/internal/kernel"
)

// chunk is how many elements are converted and worked on at a time, so that they stay in L1.
const chunk = 2048

// run is a sequence of evenly spaced elements in a buffer.
type run struct {
	buffer        *buffer
	dtype         tensor.DType
	first, stride int
}

// flat is the run of all elements of a contiguous view.
func flat(v tensor.View) run { return run{v.Buffer.(*buffer), v.DType, v.Offset, 1} }

func count(v tensor.View) int {
	n := 1
	for _, length := range v.Shape {
		n *= length
	}
	return n
}

// from drops the first n elements.
func (r run) from(n int) run {
	r.first += n * r.stride
	return r
}

// holds reports whether the run lies in memory as a plain slice of dtype.
func (r run) holds(dtype tensor.DType) bool {
	return r.dtype == dtype && r.stride == 1 && r.buffer.packed == nil
}

func (r run) bytes() []byte {
	data := r.buffer.data
	return data[r.first*r.dtype.Size() : len(data) : len(data)]
}

// elements is the buffer from the run's first element on. E must be of the dtype's size.
func elements[E any](r run) []E { return reinterpret[E](r.buffer.data)[r.first:] }

// load returns n elements as T: in place if they are stored so, or else converted into s.
func (e *engine[T]) load(s *scratch, r run, n int) []T {
	if r.holds(e.native) {
		return elements[T](r)[:n]
	}
	values := take[T](s, n)
	e.loadInto(s, values, r)
	return values
}

// target returns where to compute n results that store will then put in r.
func (e *engine[T]) target(s *scratch, r run, n int) []T {
	if r.holds(e.native) {
		return elements[T](r)[:n]
	}
	return take[T](s, n)
}

// store finishes writing values, which target or load returned for r.
func (e *engine[T]) store(s *scratch, r run, values []T) {
	if !r.holds(e.native) {
		e.storeFrom(s, r, values)
	}
}

func (e *engine[T]) loadInto(s *scratch, dst []T, r run) {
	switch {
	case r.stride == 0 && len(dst) > 1:
		e.loadInto(s, dst[:1], r)
		e.Fill(dst, dst[0])
	case r.buffer.packed != nil || r.dtype == tensor.BF16 || r.dtype == tensor.F16:
		e.decode(s, dst, r)
	case r.holds(e.native):
		copy(dst, elements[T](r)[:len(dst)])
	case r.dtype == tensor.F32:
		castStrided(dst, 1, elements[float32](r), r.stride, len(dst))
	case r.dtype == tensor.F64:
		castStrided(dst, 1, elements[float64](r), r.stride, len(dst))
	case r.dtype == tensor.I32:
		castStrided(dst, 1, elements[int32](r), r.stride, len(dst))
	default:
		castStrided(dst, 1, elements[byte](r), r.stride, len(dst))
	}
}

// decode loads the types that reach T by way of F32: packed weights and 16-bit floats.
func (e *engine[T]) decode(s *scratch, dst []T, r run) {
	mark, n := s.used, len(dst)
	singles := reinterpret[float32](dst)
	if e.native != tensor.F32 {
		singles = take[float32](s, n)
	}
	switch {
	case r.buffer.packed != nil:
		r.buffer.packed.Decode(singles, r.first)
	case r.dtype == tensor.BF16:
		e.level.WidenBF16(singles, reinterpret[byte](raw[uint16](s, r, n)))
	default:
		e.level.WidenF16(singles, reinterpret[byte](raw[uint16](s, r, n)))
	}
	if e.native != tensor.F32 {
		castStrided(dst, 1, singles, 1, n)
	}
	s.release(mark)
}

// raw returns n elements as they are stored, gathered into s if they are not adjacent.
func raw[E number](s *scratch, r run, n int) []E {
	if r.stride == 1 {
		return elements[E](r)[:n]
	}
	values := take[E](s, n)
	castStrided(values, 1, elements[E](r), r.stride, n)
	return values
}

// storeFrom rounds values into r.
func (e *engine[T]) storeFrom(s *scratch, r run, values []T) {
	switch r.dtype {
	case tensor.F32:
		castStrided(elements[float32](r), r.stride, values, 1, len(values))
	case tensor.F64:
		castStrided(elements[float64](r), r.stride, values, 1, len(values))
	case tensor.I32:
		dst := elements[int32](r)
		for i, value := range values {
			dst[i*r.stride] = truncate(float64(value))
		}
	case tensor.Bool:
		dst := elements[byte](r)
		for i, value := range values {
			dst[i*r.stride] = kernel.Truth(value != 0)
		}
	default:
		e.narrow(s, r, values)
	}
}

func (e *engine[T]) narrow(s *scratch, r run, values []T) {
	mark, n := s.used, len(values)
	singles, halves := reinterpret[float32](values), elements[uint16](r)
	if e.native != tensor.F32 {
		singles = take[float32](s, n)
		for i, value := range values {
			singles[i] = roundToOdd(float64(value))
		}
	}
	if r.stride != 1 {
		halves = take[uint16](s, n)
	}
	if r.dtype == tensor.BF16 {
		e.level.NarrowBF16(reinterpret[byte](halves[:n]), singles)
	} else {
		e.level.NarrowF16(reinterpret[byte](halves[:n]), singles)
	}
	if r.stride != 1 {
		castStrided(elements[uint16](r), r.stride, halves, 1, n)
	}
	s.release(mark)
}

// roundToOdd narrows x so that rounding the result to 16 bits equals rounding x directly.
func roundToOdd(x float64) float32 {
	nearest := float32(x)
	if float64(nearest) == x || math.IsNaN(x) {
		return nearest
	}
	bits := math.Float32bits(nearest)
	if math.Abs(float64(nearest)) > math.Abs(x) {
		bits--
	}
	return math.Float32frombits(bits | 1)
}

func truncate(x float64) int32 {
	if math.IsNaN(x) {
		return 0
	}
	return int32(min(max(x, math.MinInt32), math.MaxInt32))
}

type number interface {
	byte | uint16 | int32 | uint64 | float32 | float64
}

func castStrided[To, From number](dst []To, dstStride int, src []From, srcStride, n int) {
	for i := range n {
		dst[i*dstStride] = To(src[i*srcStride])
	}
}

// move copies n elements between runs of one dtype, bit for bit.
func move(dst, src run, n int) {
	switch size := dst.dtype.Size(); {
	case dst.stride == 1 && src.stride == 1:
		copy(dst.bytes()[:n*size], src.bytes()[:n*size])
	case size == 1:
		castStrided(elements[byte](dst), dst.stride, elements[byte](src), src.stride, n)
	case size == 2:
		castStrided(elements[uint16](dst), dst.stride, elements[uint16](src), src.stride, n)
	case size == 4:
		castStrided(elements[int32](dst), dst.stride, elements[int32](src), src.stride, n)
	default:
		castStrided(elements[uint64](dst), dst.stride, elements[uint64](src), src.stride, n)
	}
}
