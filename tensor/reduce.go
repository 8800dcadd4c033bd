package tensor

import (
	"fmt"
	"slices"
)

// reduction is a set of axes to reduce, and the shapes that result.
type reduction struct {
	axes    []int // ascending
	kept    []int // with length 1 on those axes
	dropped []int // without them
}

func (t *Tensor) planReduction(op string, axes []int) reduction {
	checkFloat(op, t)
	if len(axes) == 0 {
		axes = t.allAxes()
	}
	chosen := make([]bool, t.Rank())
	for _, axis := range axes {
		axis = t.axis(op, axis)
		if chosen[axis] {
			panic(shapeError(op, fmt.Sprintf("no axis twice in %v", axes), t.shape))
		}
		chosen[axis] = true
	}
	r := reduction{kept: t.Shape()}
	for axis, length := range t.shape {
		if chosen[axis] {
			r.axes, r.kept[axis] = append(r.axes, axis), 1
		} else {
			r.dropped = append(r.dropped, length)
		}
	}
	return r
}

// reduce runs one kernel over all the axes, so that the result is rounded once.
func (t *Tensor) reduce(op ReduceOp, r reduction, dtype DType) *Tensor {
	shape := []int{1, 1, 1}
	if count := len(r.axes); count > 0 && r.axes[count-1]-r.axes[0] == count-1 {
		shape = around(t.shape, r.axes[0], r.axes[count-1])
	} else if count > 0 {
		others := slices.DeleteFunc(t.allAxes(), func(axis int) bool { return slices.Contains(r.axes, axis) })
		t = t.Permute(append(others, r.axes...)...)
		shape = around(t.shape, len(others), t.Rank()-1)
	}
	result := t.device.empty(dtype, r.dropped...)
	t.device.backend.Reduce(op, result.dense(with(shape, 1, 1)...), t.dense(shape...))
	return result
}

// Sum adds up the given axes, or all if none is given, and drops them from the shape.
func (t *Tensor) Sum(axes ...int) *Tensor {
	r := t.planReduction("Sum", axes)
	return t.applyUnary("Sum", func(*Tape) (*Tensor, gradientOf) {
		return t.reduce(ReduceSum, r, t.dtype), func(grad *Tensor) *Tensor {
			return grad.Reshape(r.kept...).Broadcast(t.shape...)
		}
	})
}

// Mean is Sum divided by the number of terms.
func (t *Tensor) Mean(axes ...int) *Tensor {
	r := t.planReduction("Mean", axes)
	return t.device.compose(func() *Tensor {
		return t.wide().Sum(axes...).DivScalar(float64(t.Len() / product(r.kept))).Cast(t.dtype)
	})
}

// Min is Sum for the smallest element. Ties share the gradient evenly, as in torch.amin.
func (t *Tensor) Min(axes ...int) *Tensor { return t.extreme("Min", ReduceMin, axes) }

// Max is Sum for the largest element. Ties share the gradient evenly, as in torch.amax.
func (t *Tensor) Max(axes ...int) *Tensor { return t.extreme("Max", ReduceMax, axes) }

func (t *Tensor) extreme(name string, op ReduceOp, axes []int) *Tensor {
	r := t.planReduction(name, axes)
	return t.applyUnary(name, func(tape *Tape) (*Tensor, gradientOf) {
		result := t.reduce(op, r, t.dtype)
		x, y := tape.Save(t), tape.Save(result)
		return result, func(grad *Tensor) *Tensor {
			winners := x.Equal(y.Reshape(r.kept...)).Cast(wideType(x.dtype))
			share := grad.wide().Div(winners.Sum(r.axes...))
			return winners.update(OpMul, share.Reshape(r.kept...)).Cast(x.dtype)
		}
	})
}

// ArgMin returns the I32 index of the first smallest element along an axis, which it drops.
func (t *Tensor) ArgMin(axis int) *Tensor { return t.winner("ArgMin", ReduceArgMin, axis) }

// ArgMax returns the I32 index of the first largest element along an axis, which it drops.
func (t *Tensor) ArgMax(axis int) *Tensor { return t.winner("ArgMax", ReduceArgMax, axis) }

func (t *Tensor) winner(name string, op ReduceOp, axis int) *Tensor {
	r := t.planReduction(name, []int{axis})
	return t.device.compose(func() *Tensor { return t.reduce(op, r, I32) })
}

// sumTo adds up the axes along which a tensor of the given shape was broadcast to t's.
func (t *Tensor) sumTo(shape []int) *Tensor {
	if t.Len() == product(shape) {
		return t.Reshape(shape...)
	}
	var axes []int
	added := t.Rank() - len(shape)
	for axis := range t.shape {
		if axis < added || shape[axis-added] == 1 {
			axes = append(axes, axis)
		}
	}
	return t.Sum(axes...).Reshape(shape...)
}

// rowDot sums a*b along the last axis, which stays with length 1. It overwrites scratch, of their shape.
func rowDot(scratch, a, b *Tensor) *Tensor {
	return scratch.setBinary(OpMul, a, b).Sum(-1).Unsqueeze(-1)
}
