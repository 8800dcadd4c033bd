package tensor

import (
	"fmt"
	"math"
	"math/rand/v2"
	"unsafe"
)

// Element is a Go type with a dtype of its own: F32, F64, I32 or Bool.
type Element interface {
	float32 | float64 | int32 | bool
}

func dtypeOf[T Element]() DType {
	switch any(*new(T)).(type) {
	case float32:
		return F32
	case float64:
		return F64
	case int32:
		return I32
	}
	return Bool
}

func bytesOf[T Element](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*dtypeOf[T]().Size())
}

// FromSlice copies row-major values to a device. Without a shape it makes a vector.
func FromSlice[T Element](d *Device, values []T, shape ...int) *Tensor {
	if len(shape) == 0 {
		shape = []int{len(values)}
	}
	if checkedLen("FromSlice", shape) != len(values) {
		panic(shapeError("FromSlice", fmt.Sprintf("a shape of %d elements", len(values)), shape))
	}
	t := d.allocate("FromSlice", dtypeOf[T](), shape)
	d.backend.Write(t.dense(len(values)), bytesOf(values))
	return t
}

// Borrow makes a constant of little-endian bytes, such as a mapped weight, without copying them
// on the CPU. They must stay valid and unchanged until the tensor, its views and any tape that saved it are freed.
func (d *Device) Borrow(host []byte, dtype DType, shape ...int) *Tensor {
	if d.checkedSize("Borrow", dtype, shape) != len(host) {
		panic(shapeError("Borrow", fmt.Sprintf("a shape for %d bytes of %v", len(host), dtype), shape))
	}
	buffer, err := d.backend.Borrow(host)
	must("Borrow", err)
	return d.newTensor(d.newStorage(buffer, 0), dtype, rowMajor(shape))
}

// Zeros makes a tensor of zeros. Without a shape it makes a scalar.
func (d *Device) Zeros(dtype DType, shape ...int) *Tensor {
	return d.allocate("Zeros", dtype, shape).fill(0)
}

// Full makes a tensor in which every element is value. Without a shape it makes a scalar.
func (d *Device) Full(dtype DType, value float64, shape ...int) *Tensor {
	return d.allocate("Full", dtype, shape).fill(value)
}

// Normal draws from the standard normal distribution. A seed gives the same values on every back end.
func (d *Device) Normal(random *rand.Rand, dtype DType, shape ...int) *Tensor {
	return d.draw("Normal", random.NormFloat64, dtype, shape)
}

// Uniform draws evenly between 0 and 1. A seed gives the same values on every back end.
func (d *Device) Uniform(random *rand.Rand, dtype DType, shape ...int) *Tensor {
	return d.draw("Uniform", random.Float64, dtype, shape)
}

func (d *Device) draw(op string, next func() float64, dtype DType, shape []int) *Tensor {
	if !dtype.IsFloat() {
		panic(dtypeError(op, "floats", dtype))
	}
	count := checkedLen(op, shape)
	return d.compose(func() *Tensor {
		if dtype == F64 {
			return FromSlice(d, generate[float64](count, next)).Reshape(shape...)
		}
		return FromSlice(d, generate[float32](count, next)).Reshape(shape...).Cast(dtype)
	})
}

func generate[T float32 | float64](count int, next func() float64) []T {
	values := make([]T, count)
	for i := range values {
		values[i] = T(next())
	}
	return values
}

// checkedLen counts a shape's elements, refusing empty axes and sizes that overflow.
func checkedLen(op string, shape []int) int {
	count := 1
	for _, length := range shape {
		if length < 1 || length > math.MaxInt/F64.Size()/count {
			panic(shapeError(op, "positive lengths whose product is addressable", shape))
		}
		count *= length
	}
	return count
}

// checkedSize is the bytes in a new tensor, if the device can hold such a tensor.
func (d *Device) checkedSize(op string, dtype DType, shape []int) int {
	if d.closed {
		panic(misuse(op, ErrFreed, "the device is closed"))
	}
	if !d.Supports(dtype) {
		panic(dtypeError(op, "a dtype that "+d.Name()+" supports", dtype))
	}
	return checkedLen(op, shape) * dtype.Size()
}

func (d *Device) allocate(op string, dtype DType, shape []int) *Tensor {
	size := d.checkedSize(op, dtype, shape)
	buffer, err := d.backend.Alloc(size)
	must(op, err)
	return d.newTensor(d.newStorage(buffer, size), dtype, rowMajor(shape))
}

// empty makes an op's output, of undefined content.
func (d *Device) empty(dtype DType, shape ...int) *Tensor { return d.allocate("Alloc", dtype, shape) }

func (t *Tensor) emptyLike() *Tensor { return t.device.empty(t.dtype, t.shape...) }

// scalar makes a constant of t's dtype.
func (t *Tensor) scalar(value float64) *Tensor { return t.device.Full(t.dtype, value) }
