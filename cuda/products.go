//go:build cuda

package cuda

import (
	"github.com/requant-project/requant/cuda/internal/cublas"
	"github.com/requant-project/requant/tensor"
)

// arithmetic is how cuBLAS multiplies: the dtype in which both operands go to it, and whether it may use TF32.
type arithmetic struct {
	dtype  tensor.DType
	inTF32 bool
}

func arithmeticFor(left, right tensor.DType, p tensor.Precision) arithmetic {
	switch {
	case p == tensor.Exact:
		return arithmetic{dtype: tensor.F32}
	case p == tensor.Mixed:
		return arithmetic{dtype: tensor.BF16}
	case right == tensor.F16 && left != tensor.F16:
		// The left operand could overflow F16. TF32 holds every F16 exactly, and has F32's range.
		return arithmetic{dtype: tensor.F32, inTF32: true}
	}
	return arithmetic{dtype: right}
}

func (b *backend) MatMul(dst, left, right tensor.View, p tensor.Precision) {
	how := arithmeticFor(left.DType, right.DType, p)
	dtype := how.dtype
	left, freeLeft := b.operand(left, dtype)
	defer freeLeft()
	result, finish := b.resultFor(dst, dtype)
	defer finish()

	// A right operand that needs a copy may be a whole output head, so it goes a slab at a time.
	columns := right.Shape[2]
	step := columns
	if !usable(right, dtype) {
		step = b.slabLines(right.Shape[0]*right.Shape[1], dtype)
	}
	for from := 0; from < columns; from += step {
		count := min(step, columns-from)
		slab, freeSlab := b.operand(narrowed(right, 2, from, count), dtype)
		b.multiply(narrowed(result, 2, from, count), left, slab, cublas.Options{InTF32: how.inTF32})
		freeSlab()
	}
}

// slabLines is how many lines of a length make up a slab. A multiple of 8 keeps the tensor cores' operands aligned.
func (b *backend) slabLines(length int, dtype tensor.DType) int {
	return max(b.slabBytes/(length*dtype.Size())&^7, 8)
}

// layout says how cuBLAS would walk a [batch, rows, columns] view, if it can.
func layout(v tensor.View) (m cublas.Matrix, ok bool) {
	for _, isTransposed := range []bool{false, true} {
		lines, length, pitch, step := v.Shape[1], v.Shape[2], v.Strides[1], v.Strides[2]
		if lines == 1 {
			pitch = length
		}
		if (step == 1 || length == 1) && pitch >= length {
			return cublas.Matrix{DType: v.DType, Transposed: isTransposed, Pitch: pitch, Stride: v.Strides[0]}, true
		}
		v = transposed(v)
	}
	return cublas.Matrix{}, false
}

func usable(v tensor.View, dtype tensor.DType) bool {
	_, ok := layout(v)
	return ok && v.DType == dtype
}

// operand returns a view as cuBLAS can take it, which is a copy only if it must be.
func (b *backend) operand(v tensor.View, dtype tensor.DType) (result tensor.View, free func()) {
	switch {
	case usable(v, dtype):
		return v, func() {}
	case v.Strides[1] == 1: // copy along the adjacent elements
		result = transposed(b.converted(transposed(v), dtype))
	default:
		result = b.converted(v, dtype)
	}
	return result, func() { b.Free(result.Buffer) }
}

// resultFor returns where cuBLAS, which writes F32 or the operands' dtype, is to put a
// product. Finish rounds that into dst if it is not dst itself.
func (b *backend) resultFor(dst tensor.View, operands tensor.DType) (result tensor.View, finish func()) {
	if dst.DType == tensor.F32 || dst.DType == operands {
		return reshaped(dst, dst.Shape...), func() {}
	}
	result = b.scratch(tensor.F32, dst.Shape...)
	return result, func() {
		b.Copy(dst, result)
		b.Free(result.Buffer)
	}
}

// multiply queues the product of usable views.
func (b *backend) multiply(result, left, right tensor.View, options cublas.Options) {
	matrix := func(v tensor.View) cublas.Matrix {
		m, _ := layout(v)
		m.Address = b.start(v)
		return m
	}
	product := cublas.Product{
		Result: matrix(result), Left: matrix(left), Right: matrix(right), Options: options,
		Batch: left.Shape[0], M: left.Shape[1], K: left.Shape[2], N: right.Shape[2],
	}
	if b.pause != nil && product.CanMerge() {
		b.joinProduct(product)
		return
	}
	b.queue("multiplying", func() error { return b.blas.Multiply(product) })
}
