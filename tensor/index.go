package tensor

import (
	"fmt"
	"slices"
)

// checkIndex checks an indexing op's operands and resolves its axis.
func (t *Tensor) checkIndex(op string, axis int, index *Tensor) int {
	checkLive(op, t, index)
	if index.dtype != I32 {
		panic(dtypeError(op, "I32 indices", index.dtype))
	}
	return t.axis(op, axis)
}

// Gather picks along an axis: on axis 1, result[i,j,k] = t[i, index[i,j,k], k]. index has
// t's shape on the other axes. An index out of range is a device fault, reported by the next read.
func (t *Tensor) Gather(axis int, index *Tensor) *Tensor {
	axis = t.checkIndex("Gather", axis, index)
	checkSameOffAxis("Gather", axis, t, index)
	return t.applyUnary("Gather", func(tape *Tape) (*Tensor, gradientOf) {
		result := t.device.empty(t.dtype, index.shape...)
		shape := around(index.shape, axis, axis)
		src := t.dense(around(t.shape, axis, axis)...)
		t.device.backend.Gather(result.dense(shape...), src, index.strided(shape...))
		saved := tape.Save(index)
		return result, func(grad *Tensor) *Tensor {
			return t.device.Zeros(wideType(t.dtype), t.shape...).scatter(axis, saved, grad).Cast(t.dtype)
		}
	})
}

// ScatterAdd is the reverse of Gather: on axis 1, it returns t with each source[i,j,k] added
// at [i, index[i,j,k], k]. Repeated indices add up in order, so every run gives the same bits.
func (t *Tensor) ScatterAdd(axis int, index, source *Tensor) *Tensor {
	axis = t.checkIndex("ScatterAdd", axis, index)
	checkFloat("ScatterAdd", t, source)
	checkSameShape("ScatterAdd", index, source)
	checkSameOffAxis("ScatterAdd", axis, t, source)
	return Apply("ScatterAdd", []*Tensor{t, source}, func(tape *Tape) (*Tensor, Rule) {
		result := t.device.empty(wideType(t.dtype), t.shape...).set(t).scatter(axis, index, source)
		saved := tape.SaveFor(1, index)
		return result.Cast(t.dtype), tape.each(unchanged, func(grad *Tensor) *Tensor {
			return grad.Gather(axis, saved)
		})
	})
}

// scatter is ScatterAdd in place, into a contiguous tensor.
func (t *Tensor) scatter(axis int, index, source *Tensor) *Tensor {
	shape := around(source.shape, axis, axis)
	dst := t.dense(around(t.shape, axis, axis)...)
	t.device.backend.ScatterAdd(dst, source.Cast(t.dtype).dense(shape...), index.strided(shape...))
	return t
}

// IndexSelect picks whole slices along an axis, which index's shape replaces: on
// axis 0 of an embedding table, it looks up token ids of any shape.
func (t *Tensor) IndexSelect(axis int, index *Tensor) *Tensor {
	axis = t.checkIndex("IndexSelect", axis, index)
	return t.device.compose(func() *Tensor {
		return t.Gather(axis, t.spread(axis, index)).Reshape(with(t.shape, axis, index.shape...)...)
	})
}

// IndexAdd is the reverse of IndexSelect: it returns t with source's slices added at index.
func (t *Tensor) IndexAdd(axis int, index, source *Tensor) *Tensor {
	axis = t.checkIndex("IndexAdd", axis, index)
	checkFloat("IndexAdd", t, source)
	if want := with(t.shape, axis, index.shape...); !slices.Equal(source.shape, want) {
		panic(shapeError("IndexAdd", fmt.Sprintf("a source of shape %v", want), t.shape, source.shape))
	}
	return t.device.compose(func() *Tensor {
		spread := t.spread(axis, index)
		return t.ScatterAdd(axis, spread, source.Reshape(spread.shape...))
	})
}

// spread lays indices along one of t's axes and repeats them, by zero strides, over the others.
func (t *Tensor) spread(axis int, index *Tensor) *Tensor {
	ones := slices.Repeat([]int{1}, t.Rank())
	return index.Reshape(with(ones, axis, index.Len())...).Broadcast(with(t.shape, axis, index.Len())...)
}

// TopK returns the k largest elements along the last axis, largest first, and their I32
// indices. Among equals the lower index comes first. The values are differentiable.
func (t *Tensor) TopK(k int) (values, indices *Tensor) {
	checkFloat("TopK", t)
	last := t.axis("TopK", -1)
	if k < 1 || k > t.shape[last] {
		panic(shapeError("TopK", fmt.Sprintf("k = %d to be between 1 and the last axis's length", k), t.shape))
	}
	indices = t.device.compose(func() *Tensor {
		result := t.device.empty(I32, with(t.shape, last, k)...)
		t.device.backend.TopK(result.rows(), t.rows())
		return result
	})
	return t.Gather(last, indices), indices
}
