package tensor

// This file hands tensors to the back end. Its setters overwrite their receiver and record
// nothing, so they are only for tensors that an op has just made. Operands are broadcast to the receiver.

func (t *Tensor) viewOf(l layout) View {
	return View{Buffer: t.storage.buffer, DType: t.dtype, Offset: l.offset, Shape: l.shape, Strides: l.strides}
}

// dense gives a kernel t's elements as a contiguous view of the given shape. A tensor
// that is not contiguous is copied first, into the current scope.
func (t *Tensor) dense(shape ...int) View {
	if !t.contiguous() {
		t = t.emptyLike().set(t)
	}
	l := rowMajor(shape)
	l.offset = t.offset
	return t.viewOf(l)
}

// strided is dense for kernels that take any strides: it copies only if no strides give the shape.
func (t *Tensor) strided(shape ...int) View {
	if l, ok := t.reshaped(shape); ok {
		return t.viewOf(l)
	}
	return t.dense(shape...)
}

// rows is dense with all axes but the last merged.
func (t *Tensor) rows() View {
	width := t.Dim(-1)
	return t.dense(t.Len()/width, width)
}

// elementwise calls kernel on views of t and the operands, with as few axes as possible.
func (t *Tensor) elementwise(kernel func(views []View), operands ...*Tensor) *Tensor {
	tensors := append([]*Tensor{t}, operands...)
	layouts := make([]layout, len(tensors))
	for i, operand := range tensors {
		layouts[i] = operand.broadcast(t.shape)
	}
	views := make([]View, len(tensors))
	for i, l := range coalesce(layouts...) {
		views[i] = tensors[i].viewOf(l)
	}
	withinRank(kernel, views)
	return t
}

// withinRank loops over the leading axes that are beyond a kernel's reach.
func withinRank(kernel func(views []View), views []View) {
	if len(views[0].Shape) <= MaxRank {
		kernel(views)
		return
	}
	for position := range views[0].Shape[0] {
		inner := make([]View, len(views))
		for i, v := range views {
			inner[i] = View{v.Buffer, v.DType, v.Offset + position*v.Strides[0], v.Shape[1:], v.Strides[1:]}
		}
		withinRank(kernel, inner)
	}
}

func (t *Tensor) fill(value float64) *Tensor {
	return t.elementwise(func(v []View) { t.device.backend.Fill(v[0], value) })
}

func (t *Tensor) set(src *Tensor) *Tensor {
	return t.elementwise(func(v []View) { t.device.backend.Copy(v[0], v[1]) }, src)
}

func (t *Tensor) setUnary(op UnaryOp, src *Tensor) *Tensor {
	return t.elementwise(func(v []View) { t.device.backend.Unary(op, v[0], v[1]) }, src)
}

func (t *Tensor) setAffine(src *Tensor, scale, shift float64) *Tensor {
	return t.elementwise(func(v []View) { t.device.backend.Affine(v[0], v[1], scale, shift) }, src)
}

func (t *Tensor) setBinary(op BinaryOp, a, b *Tensor) *Tensor {
	return t.elementwise(func(v []View) { t.device.backend.Binary(op, v[0], v[1], v[2]) }, a, b)
}

func (t *Tensor) setBinaryScalar(op BinaryOp, a *Tensor, b float64) *Tensor {
	kernel, isFused := t.device.backend.(ScalarOperands)
	if !isFused || a.dtype != F32 {
		return t.setBinary(op, a, a.scalar(b))
	}
	return t.elementwise(func(v []View) { kernel.BinaryScalar(op, v[0], v[1], float32(b)) }, a)
}

// update sets t to t op operand.
func (t *Tensor) update(op BinaryOp, operand *Tensor) *Tensor { return t.setBinary(op, t, operand) }
