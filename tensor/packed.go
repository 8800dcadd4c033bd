package tensor

import (
	"fmt"
	"slices"
)

// PackedWeight is a frozen weight that a device holds in its stored bits.
// It belongs to a scope and is freed like a tensor.
type PackedWeight struct {
	// bits gives the weight its lifetime and shape. Only packed kernels can read its buffer.
	bits *Tensor
}

// BorrowPacked is Borrow for a packed weight.
func (d *Device) BorrowPacked(w Packed) *PackedWeight {
	d.checkedSize("BorrowPacked", w.DType(), w.Shape())
	buffer, err := d.backend.BorrowPacked(w)
	must("BorrowPacked", err)
	return &PackedWeight{d.newTensor(d.newStorage(buffer, 0), w.DType(), rowMajor(w.Shape()))}
}

// Shape is [outputs, inputs] for a linear layer's weight.
func (w *PackedWeight) Shape() []int { return w.bits.Shape() }

// DType is the type that decoded values are rounded to.
func (w *PackedWeight) DType() DType { return w.bits.dtype }

// Keep is Tensor.Keep for a packed weight.
func (w *PackedWeight) Keep() *PackedWeight {
	w.live("Keep").Keep()
	return w
}

// KeepUntilFree is Tensor.KeepUntilFree for a packed weight.
func (w *PackedWeight) KeepUntilFree() *PackedWeight {
	w.live("KeepUntilFree").KeepUntilFree()
	return w
}

// Free is Tensor.Free for a packed weight.
func (w *PackedWeight) Free() {
	if w != nil {
		w.bits.Free()
	}
}

func (w *PackedWeight) live(op string) *Tensor {
	if w == nil {
		panic(misuse(op, ErrArgument, "the packed weight is nil"))
	}
	checkLive(op, w.bits)
	return w.bits
}

// Unpack decodes count rows, from row first on, into an F32 constant.
func (w *PackedWeight) Unpack(first, count int) *Tensor {
	bits := w.live("Unpack")
	if rows := bits.shape[bits.axis("Unpack", 0)]; first < 0 || count < 1 || count > rows-first {
		panic(shapeError("Unpack", fmt.Sprintf("a weight with %d rows from row %d on", count, first), bits.shape))
	}
	result := bits.device.empty(F32, with(bits.shape, 0, count)...)
	bits.device.backend.Unpack(result.dense(result.Len()), bits.storage.buffer, first*bits.strides[0])
	return result
}

// LinearPacked is Linear for a packed weight. It gives a gradient to t alone, and its
// tape holds the packed bits, never a dense copy.
func (t *Tensor) LinearPacked(weight *PackedWeight) *Tensor {
	const op = "LinearPacked"
	checkFloat(op, t)
	checkLive(op, t, weight.live(op))
	shape := t.checkLinear(op, weight.bits.shape)
	return t.applyUnary(op, func(tape *Tape) (*Tensor, gradientOf) {
		bits := tape.Save(weight.bits)
		return packedProduct(shape, t, weight.bits, false), func(grad *Tensor) *Tensor {
			return packedProduct(t.shape, grad, bits, true)
		}
	})
}

// LinearPackedScaled is LinearPacked with row i of the weight multiplied by scale[i], as in
// a format that stores one scale per output. The scale is as frozen as the weight: one
// that needs gradients is refused.
func (t *Tensor) LinearPackedScaled(weight *PackedWeight, scale *Tensor) *Tensor {
	const op = "LinearPackedScaled"
	checkConstant(op, "the scale of a packed weight", scale)
	checkLive(op, t, weight.live(op), scale)
	t.checkLinear(op, weight.bits.shape)
	if !slices.Equal(scale.shape, weight.bits.shape[:1]) {
		panic(shapeError(op, "a weight [outputs, inputs] and a scale [outputs]", weight.bits.shape, scale.shape))
	}
	return t.device.compose(func() *Tensor { return t.LinearPacked(weight).Mul(scale.Cast(t.dtype)) })
}

func packedProduct(shape []int, x, bits *Tensor, backward bool) *Tensor {
	d := x.device
	result, precision := d.empty(x.dtype, shape...), d.precision
	if backward {
		precision = precision.ofGradients()
	}
	d.backend.PackedMatMul(result.rows(), x.rows(), bits.storage.buffer, backward, precision)
	return result
}
