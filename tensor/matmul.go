package tensor

import "slices"

func checkProductTypes(op string, a, b *Tensor) {
	checkLive(op, a, b)
	mixed := a.dtype == F32 && (b.dtype == BF16 || b.dtype == F16)
	if !mixed && (a.dtype != b.dtype || !a.dtype.IsFloat()) {
		panic(dtypeError(op, "one float dtype, or F32 with BF16 or F16", a.dtype, b.dtype))
	}
}

// MatMul multiplies [..., m, k] by [..., k, n], broadcasting the leading axes. Transposed
// and sliced operands are read in place. other has t's dtype or, when that is F32, BF16 or F16.
func (t *Tensor) MatMul(other *Tensor) *Tensor {
	checkProductTypes("MatMul", t, other)
	if t.Rank() < 2 || other.Rank() < 2 || t.Dim(-1) != other.Dim(-2) {
		panic(shapeError("MatMul", "[..., m, k] and [..., k, n]", t.shape, other.shape))
	}
	d := t.device
	if other.Rank() == 2 {
		// One tall product beats a batch, and its backward pass needs no sum over the batch.
		return d.compose(func() *Tensor { return t.Linear(other.Transpose(0, 1)) })
	}
	batch, ok := broadcastShapes(t.shape[:t.Rank()-2], other.shape[:other.Rank()-2])
	if !ok {
		panic(shapeError("MatMul", "leading axes that broadcast", t.shape, other.shape))
	}
	return Apply("MatMul", []*Tensor{t, other}, func(tape *Tape) (*Tensor, Rule) {
		b, a := tape.SaveFor(0, other), tape.SaveFor(1, t)
		return batchedProduct(batch, t, other, d.precision), tape.each(
			func(grad *Tensor) *Tensor { return gradientProduct(batch, grad, b.Transpose(-1, -2)).sumTo(t.shape) },
			func(grad *Tensor) *Tensor {
				return gradientProduct(batch, a.Transpose(-1, -2), grad).sumTo(other.shape).Cast(other.dtype)
			})
	})
}

func gradientProduct(batch []int, a, b *Tensor) *Tensor {
	return batchedProduct(batch, a, b, a.device.precision.ofGradients())
}

func batchedProduct(batch []int, a, b *Tensor, precision Precision) *Tensor {
	d, count := a.device, product(batch)
	m, k, n := a.Dim(-2), a.Dim(-1), b.Dim(-1)
	operand := func(t *Tensor, rows, columns int) View {
		return t.view(t.broadcast(slices.Concat(batch, []int{rows, columns}))).strided(count, rows, columns)
	}
	result := d.empty(a.dtype, slices.Concat(batch, []int{m, n})...)
	d.backend.MatMul(result.dense(count, m, n), operand(a, m, k), operand(b, k, n), precision)
	return result
}

// checkLinear checks t against an [outputs, inputs] weight and returns the result's shape.
func (t *Tensor) checkLinear(op string, weight []int) []int {
	if t.Rank() < 1 || len(weight) != 2 || t.Dim(-1) != weight[1] {
		panic(shapeError(op, "[..., inputs] and a weight [outputs, inputs]", t.shape, weight))
	}
	return with(t.shape, t.Rank()-1, weight[0])
}

// Linear multiplies t [..., inputs] by the transpose of weight [outputs, inputs].
// An F32 t reads a BF16 or F16 weight as it is stored, without a converted copy.
func (t *Tensor) Linear(weight *Tensor) *Tensor {
	checkProductTypes("Linear", t, weight)
	shape := t.checkLinear("Linear", weight.shape)
	outputs, inputs := weight.shape[0], weight.shape[1]
	return Apply("Linear", []*Tensor{t, weight}, func(tape *Tape) (*Tensor, Rule) {
		flat := t.Reshape(-1, inputs)
		w, x := tape.SaveFor(0, weight), tape.SaveFor(1, flat)
		return batchedProduct(nil, flat, weight.Transpose(0, 1), t.device.precision).Reshape(shape...), tape.each(
			func(grad *Tensor) *Tensor {
				return gradientProduct(nil, grad.Reshape(-1, outputs), w).Reshape(t.shape...)
			},
			func(grad *Tensor) *Tensor {
				return gradientProduct(nil, grad.Reshape(-1, outputs).Transpose(0, 1), x).Cast(weight.dtype)
			})
	})
}
