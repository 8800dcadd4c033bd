package tensor

import (
	"fmt"
	"slices"
)

// Reshape gives the same elements another shape, in which one length may be -1 to have
// it worked out. It copies only if no strides describe the result.
func (t *Tensor) Reshape(shape ...int) *Tensor {
	checkLive("Reshape", t)
	resolved := shape
	if free := slices.Index(shape, -1); free >= 0 {
		resolved = with(shape, free, max(1, t.Len()/checkedLen("Reshape", with(shape, free, 1))))
	}
	if checkedLen("Reshape", resolved) != t.Len() {
		panic(shapeError("Reshape", "as many elements after as before", t.shape, shape))
	}
	return t.applyUnary("Reshape", func(*Tape) (*Tensor, gradientOf) {
		rule := func(grad *Tensor) *Tensor { return grad.Reshape(t.shape...) }
		if l, ok := t.reshaped(resolved); ok {
			return t.view(l), rule
		}
		return t.Copy().view(rowMajor(resolved)), rule
	})
}

// Unsqueeze inserts an axis of length 1, which becomes the given axis of the result.
func (t *Tensor) Unsqueeze(axis int) *Tensor {
	checkLive("Unsqueeze", t)
	rank := t.Rank() + 1
	if axis < -rank || axis >= rank {
		panic(shapeError("Unsqueeze", fmt.Sprintf("a tensor with room for an axis %d", axis), t.shape))
	}
	return t.Reshape(slices.Insert(t.Shape(), (axis+rank)%rank, 1)...)
}

// Squeeze removes an axis of length 1.
func (t *Tensor) Squeeze(axis int) *Tensor {
	checkLive("Squeeze", t)
	axis = t.axis("Squeeze", axis)
	if t.shape[axis] != 1 {
		panic(shapeError("Squeeze", fmt.Sprintf("length 1 on axis %d", axis), t.shape))
	}
	return t.Reshape(with(t.shape, axis)...)
}

// Permute returns a view whose axis i is t's axis order[i].
func (t *Tensor) Permute(order ...int) *Tensor {
	checkLive("Permute", t)
	l := layout{offset: t.offset}
	inverse := slices.Repeat([]int{-1}, t.Rank())
	for position, axis := range order {
		axis = t.axis("Permute", axis)
		inverse[axis] = position
		l.shape, l.strides = append(l.shape, t.shape[axis]), append(l.strides, t.strides[axis])
	}
	if len(order) != t.Rank() || slices.Contains(inverse, -1) {
		panic(shapeError("Permute", fmt.Sprintf("each axis once in %v", order), t.shape))
	}
	return t.applyUnary("Permute", func(*Tape) (*Tensor, gradientOf) {
		return t.view(l), func(grad *Tensor) *Tensor { return grad.Permute(inverse...) }
	})
}

// Transpose returns a view with two axes swapped.
func (t *Tensor) Transpose(a, b int) *Tensor {
	checkLive("Transpose", t)
	a, b = t.axis("Transpose", a), t.axis("Transpose", b)
	order := t.allAxes()
	order[a], order[b] = b, a
	return t.Permute(order...)
}

func (t *Tensor) allAxes() []int {
	axes := make([]int, t.Rank())
	for axis := range axes {
		axes[axis] = axis
	}
	return axes
}

// Broadcast returns a view that repeats t to fill shape, by NumPy's rule.
func (t *Tensor) Broadcast(shape ...int) *Tensor {
	checkLive("Broadcast", t)
	checkedLen("Broadcast", shape)
	if common, ok := broadcastShapes(t.shape, shape); !ok || !slices.Equal(common, shape) {
		panic(shapeError("Broadcast", "a shape that the tensor broadcasts to", t.shape, shape))
	}
	return t.applyUnary("Broadcast", func(*Tape) (*Tensor, gradientOf) {
		return t.view(t.broadcast(shape)), summedTo(t.shape, unchanged)
	})
}

// Narrow returns a view of length elements of an axis, from start on.
func (t *Tensor) Narrow(axis, start, length int) *Tensor {
	return t.slice("Narrow", axis, start, start+length, 1)
}

// Slice returns a view of every step-th element of an axis, from start up to but not including stop.
func (t *Tensor) Slice(axis, start, stop, step int) *Tensor {
	return t.slice("Slice", axis, start, stop, step)
}

func (t *Tensor) slice(name string, axis, start, stop, step int) *Tensor {
	checkLive(name, t)
	axis = t.axis(name, axis)
	if start < 0 || stop <= start || stop > t.shape[axis] || step < 1 {
		want := fmt.Sprintf("%d:%d:%d to be a rising range within axis %d", start, stop, step, axis)
		panic(shapeError(name, want, t.shape))
	}
	count := (stop-start-1)/step + 1
	part := func(whole *Tensor) *Tensor {
		return whole.view(whole.sliced(axis, start, count, min(step, stop-start)))
	}
	return t.applyUnary(name, func(*Tape) (*Tensor, gradientOf) {
		return part(t), func(grad *Tensor) *Tensor {
			whole := t.zerosLike()
			part(whole).set(grad)
			return whole
		}
	})
}

// Chunk splits an axis into views of ceil(length/count) elements. As in PyTorch,
// the last may be shorter and there may be fewer than count.
func (t *Tensor) Chunk(axis, count int) []*Tensor {
	checkLive("Chunk", t)
	if count < 1 {
		panic(misuse("Chunk", ErrArgument, "%d chunks", count))
	}
	length := t.shape[t.axis("Chunk", axis)]
	size := (length-1)/count + 1
	var chunks []*Tensor
	for start := 0; start < length; start += size {
		chunks = append(chunks, t.Narrow(axis, start, min(size, length-start)))
	}
	return chunks
}

// Cat joins tensors along an axis.
func Cat(axis int, parts ...*Tensor) *Tensor {
	parts = slices.Clone(parts)
	return Apply("Cat", parts, func(tape *Tape) (*Tensor, Rule) {
		checkSameDType("Cat", parts...)
		first := parts[0]
		axis = first.axis("Cat", axis)
		places := make([]gradientOf, len(parts))
		total := 0
		for i, part := range parts {
			checkSameOffAxis("Cat", axis, first, part)
			start := total
			places[i] = func(whole *Tensor) *Tensor { return whole.Narrow(axis, start, part.shape[axis]) }
			total += part.shape[axis]
		}
		result := first.device.empty(first.dtype, with(first.shape, axis, total)...)
		first.device.ForEach(len(parts), 0, func(i int) { places[i](result).set(parts[i]) })
		return result, tape.each(places...)
	})
}

func checkSameOffAxis(op string, axis int, a, b *Tensor) {
	if a.Rank() != b.Rank() || !slices.Equal(with(a.shape, axis), with(b.shape, axis)) {
		panic(shapeError(op, fmt.Sprintf("shapes that differ only on axis %d", axis), a.shape, b.shape))
	}
}

// Pad puts zeros before and after an axis.
func (t *Tensor) Pad(axis, before, after int) *Tensor {
	checkLive("Pad", t)
	axis = t.axis("Pad", axis)
	if before < 0 || after < 0 {
		panic(misuse("Pad", ErrArgument, "negative padding in %d and %d", before, after))
	}
	middle := func(padded *Tensor) *Tensor { return padded.Narrow(axis, before, t.shape[axis]) }
	return t.applyUnary("Pad", func(*Tape) (*Tensor, gradientOf) {
		result := t.device.Zeros(t.dtype, with(t.shape, axis, before+t.shape[axis]+after)...)
		middle(result).set(t)
		return result, middle
	})
}

// Copy returns the same values in new, contiguous storage.
func (t *Tensor) Copy() *Tensor {
	return t.applyUnary("Copy", func(*Tape) (*Tensor, gradientOf) { return t.emptyLike().set(t), unchanged })
}

// Contiguous is Copy, except that a tensor already in row-major order shares its storage.
func (t *Tensor) Contiguous() *Tensor {
	checkLive("Contiguous", t)
	if t.contiguous() {
		return t.Cast(t.dtype)
	}
	return t.Copy()
}

// Cast converts to a dtype: floats round to nearest even, and truncate to I32. A cast
// to the dtype that t has already shares its storage.
func (t *Tensor) Cast(dtype DType) *Tensor {
	return t.applyUnary("Cast", func(*Tape) (*Tensor, gradientOf) {
		if dtype == t.dtype {
			return t, unchanged
		}
		return t.device.allocate("Cast", dtype, t.shape).set(t), func(grad *Tensor) *Tensor {
			return grad.Cast(t.dtype)
		}
	})
}
