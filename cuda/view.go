//go:build cuda

package cuda

import (
	"slices"
	"unsafe"

	"github.com/requant-project/requant/tensor"
)

func elements(shape []int) int {
	count := 1
	for _, length := range shape {
		count *= length
	}
	return count
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

// contiguous lays a row-major shape over the start of a buffer.
func contiguous(memory tensor.Buffer, dtype tensor.DType, shape ...int) tensor.View {
	strides := make([]int, len(shape))
	for axis := range shape {
		strides[axis] = elements(shape[axis+1:])
	}
	return tensor.View{Buffer: memory, DType: dtype, Shape: shape, Strides: strides}
}

// reshaped lays a shape over the first elements of a contiguous view.
func reshaped(v tensor.View, shape ...int) tensor.View {
	result := contiguous(v.Buffer, v.DType, shape...)
	result.Offset = v.Offset
	return result
}

func narrowed(v tensor.View, axis, from, length int) tensor.View {
	v.Offset += from * v.Strides[axis]
	v.Shape = slices.Clone(v.Shape)
	v.Shape[axis] = length
	return v
}

// transposed swaps the rows and columns of [batch, rows, columns].
func transposed(v tensor.View) tensor.View {
	v.Shape = []int{v.Shape[0], v.Shape[2], v.Shape[1]}
	v.Strides = []int{v.Strides[0], v.Strides[2], v.Strides[1]}
	return v
}

// aligned reports whether every view starts on a whole vector. Buffers themselves do.
func aligned(width int, views ...tensor.View) bool {
	return !slices.ContainsFunc(views, func(v tensor.View) bool { return v.Offset%width != 0 })
}

func floatBytes(values []float32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*tensor.F32.Size())
}
