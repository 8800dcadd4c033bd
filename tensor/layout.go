package tensor

import "slices"

// layout places a shape in a buffer. Its slices are shared and never changed.
type layout struct {
	offset         int
	shape, strides []int
}

func rowMajor(shape []int) layout {
	strides := make([]int, len(shape))
	for axis, stride := len(shape)-1, 1; axis >= 0; axis-- {
		strides[axis] = stride
		stride *= shape[axis]
	}
	return layout{shape: slices.Clone(shape), strides: strides}
}

func product(lengths []int) int {
	count := 1
	for _, length := range lengths {
		count *= length
	}
	return count
}

// with returns a copy of values in which one is replaced by any number of others.
func with(values []int, index int, replacement ...int) []int {
	return slices.Concat(values[:index], replacement, values[index+1:])
}

func (l layout) contiguous() bool {
	for axis, stride := len(l.shape)-1, 1; axis >= 0; axis-- {
		if l.shape[axis] > 1 && l.strides[axis] != stride {
			return false
		}
		stride *= l.shape[axis]
	}
	return true
}

// sliced takes count elements of an axis, step apart.
func (l layout) sliced(axis, start, count, step int) layout {
	stride := l.strides[axis]
	return layout{l.offset + start*stride, with(l.shape, axis, count), with(l.strides, axis, stride*step)}
}

// broadcast repeats axes of length 1, and missing leading ones, to fill shape.
func (l layout) broadcast(shape []int) layout {
	strides := make([]int, len(shape))
	missing := len(shape) - len(l.shape)
	for axis, length := range l.shape {
		if length == shape[missing+axis] {
			strides[missing+axis] = l.strides[axis]
		}
	}
	return layout{l.offset, slices.Clone(shape), strides}
}

// reshaped reads the same elements in the same order under another shape, if strides can do that.
func (l layout) reshaped(shape []int) (layout, bool) {
	runs := coalesce(l)[0]
	strides := make([]int, len(shape))
	run, used := len(runs.shape)-1, 1
	for axis := len(shape) - 1; axis >= 0; axis-- {
		if used == runs.shape[run] && shape[axis] > 1 {
			run, used = run-1, 1
		}
		strides[axis] = runs.strides[run] * used
		if used *= shape[axis]; runs.shape[run]%used != 0 {
			return layout{}, false
		}
	}
	return layout{l.offset, slices.Clone(shape), strides}, true
}

// coalesce drops axes of length 1 from layouts of one shape, and merges neighbouring
// axes that all of them step through evenly. At least one axis remains.
func coalesce(layouts ...layout) []layout {
	merged := make([]layout, len(layouts))
	var shape []int
	for axis, length := range layouts[0].shape {
		if length == 1 {
			continue
		}
		last := len(shape) - 1
		joins := last >= 0
		for i, l := range layouts {
			joins = joins && merged[i].strides[last] == l.strides[axis]*length
		}
		if joins {
			shape[last] *= length
		} else {
			shape = append(shape, length)
		}
		for i, l := range layouts {
			merged[i].strides = append(merged[i].strides[:len(shape)-1], l.strides[axis])
		}
	}
	for i, l := range layouts {
		merged[i].offset, merged[i].shape = l.offset, shape
		if shape == nil {
			merged[i].shape, merged[i].strides = []int{1}, []int{1}
		}
	}
	return merged
}

// broadcastShapes returns the shape that both broadcast to, by NumPy's rule.
func broadcastShapes(a, b []int) ([]int, bool) {
	if len(a) < len(b) {
		a, b = b, a
	}
	shape := slices.Clone(a)
	for axis, length := range b {
		common := &shape[len(a)-len(b)+axis]
		if length != *common && length != 1 && *common != 1 {
			return nil, false
		}
		*common = max(*common, length)
	}
	return shape, true
}

// around sees a shape as [outer, n, inner], where n spans the axes from first to last.
func around(shape []int, first, last int) []int {
	return []int{product(shape[:first]), product(shape[first : last+1]), product(shape[last+1:])}
}
