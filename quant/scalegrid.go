package quant

import (
	"errors"
	"fmt"
	"math"
	"slices"
)

// ScaleGrid gives each element of a weight its scale: one for the tensor, one to a row,
// or one to a block. It is safe for concurrent use.
type ScaleGrid struct {
	values []float32
	axes   []GridAxis
	// walk is axes with the trailing ones that share a scale folded together, so that
	// its rows are as long as they can be. A row's scales lie side by side in values.
	walk     []GridAxis
	elements int
}

// GridAxis ties an axis of the weight to the scales. The scale of an element is
// Values()[n], where n sums position/Block*Stride over the axes.
type GridAxis struct {
	Length int // of the weight
	Block  int // positions that share a scale; at least 1
	Stride int // zero if the whole axis shares one
}

// NewScaleGrid lays row-major scales over a weight. It keeps values, and does not copy them.
//
// With a block, each of the scale's last len(block) axes is repeated a block's length, and
// every axis is cropped to the weight's, so that edge blocks are short and surplus scales
// unused. Then axes of length 1 are appended up to the weight's rank: unlike in NumPy,
// [N] scales the rows of [N, K]. Each axis must now be 1 or the weight's length.
func NewScaleGrid(weightShape, scaleShape []int, values []float32, block []int) (*ScaleGrid, error) {
	axes, err := gridAxes(weightShape, scaleShape, block)
	if err != nil {
		return nil, gridError(weightShape, scaleShape, block, err)
	}
	if count, _ := elementCount(scaleShape); count != len(values) {
		return nil, fmt.Errorf("scale of shape %v has %d values, not %d", scaleShape, len(values), count)
	}
	elements, _ := elementCount(weightShape)
	return &ScaleGrid{values: values, axes: axes, walk: foldAxes(axes), elements: elements}, nil
}

// CheckScaleGrid refuses the shapes that NewScaleGrid refuses, and also a grid with more
// scales than the weight has blocks: that usually means a wrong block size.
func CheckScaleGrid(weightShape, scaleShape, block []int) error {
	axes, err := gridAxes(weightShape, scaleShape, block)
	if err != nil {
		return gridError(weightShape, scaleShape, block, err)
	}
	for i, scales := range scaleShape {
		if needed := ceilDiv(axes[i].Length, axes[i].Block); scales > max(needed, 1) {
			cause := fmt.Errorf("axis %d has %d scales but needs only %d", i, scales, needed)
			return gridError(weightShape, scaleShape, block, cause)
		}
	}
	return nil
}

func gridError(weightShape, scaleShape, block []int, cause error) error {
	if len(block) == 0 {
		return fmt.Errorf("scale of shape %v does not fit weight of shape %v: %w", scaleShape, weightShape, cause)
	}
	return fmt.Errorf("scale of shape %v does not fit weight of shape %v in blocks of %v: %w",
		scaleShape, weightShape, block, cause)
}

func gridAxes(weightShape, scaleShape, block []int) ([]GridAxis, error) {
	_, weightOK := elementCount(weightShape)
	_, scaleOK := elementCount(scaleShape)
	switch {
	case !weightOK || !scaleOK:
		return nil, errors.New("a length is negative or too large")
	case len(scaleShape) > len(weightShape):
		return nil, errors.New("the scale has more axes than the weight")
	case len(block) > len(scaleShape):
		return nil, errors.New("the block has more axes than the scale")
	case len(block) > 0 && slices.Min(block) < 1:
		return nil, errors.New("a block's length must be positive")
	}
	axes := make([]GridAxis, len(weightShape))
	stride := 1
	for i, length := range slices.Backward(weightShape) {
		scales, repeat := 1, 1
		if i < len(scaleShape) {
			scales = scaleShape[i]
			if j := i - len(scaleShape) + len(block); j >= 0 {
				repeat = block[j]
			}
		}
		needed := ceilDiv(length, repeat)
		broadcast, cropped := scales == 1 && repeat == 1, len(block) > 0 && scales > needed
		switch {
		case scales != needed && !broadcast && !cropped:
			return nil, fmt.Errorf("axis %d has %d scales but needs %d", i, scales, needed)
		case broadcast || needed <= 1:
			axes[i] = GridAxis{Length: length, Block: max(length, 1)}
		default:
			axes[i] = GridAxis{Length: length, Block: repeat, Stride: stride}
		}
		stride *= scales
	}
	return axes, nil
}

func foldAxes(axes []GridAxis) []GridAxis {
	row := GridAxis{Length: 1, Block: 1}
	for len(axes) > 0 && row.Stride == 0 && axes[len(axes)-1].Stride <= 1 {
		outer := axes[len(axes)-1]
		row = GridAxis{Length: outer.Length * row.Length, Block: outer.Block * row.Length, Stride: outer.Stride}
		axes = axes[:len(axes)-1]
	}
	return append(slices.Clone(axes), row)
}

// Values returns the scales that the grid was made with.
func (g *ScaleGrid) Values() []float32 { return g.values }

// Axes returns one entry for each axis of the weight, which the caller must not change.
func (g *ScaleGrid) Axes() []GridAxis { return g.axes }

// Apply multiplies values, the weight's row-major elements from first on, by their scales.
func (g *ScaleGrid) Apply(first int, values []float32) { g.apply(Fast, first, values) }

func (g *ScaleGrid) apply(k Kernels, first int, values []float32) {
	g.eachSpan(first, len(values), func(from, to int, scales []float32, run int) {
		k.level.ScaleRuns(values[from:to], scales, run)
	})
}

// firstNotNear returns the first element of a run that is further from its source than relative times
// that source and steps times its scale allow, or -1.
func (k Kernels) firstNotNear(g *ScaleGrid, source, decoded []float32, first int, relative, steps float32) int {
	bad := -1
	g.eachSpan(first, len(source), func(from, to int, scales []float32, run int) {
		i := k.level.FirstNotNear(source[from:to], decoded[from:to], scales, run, relative, steps)
		if i >= 0 && bad < 0 {
			bad = from + i
		}
	})
	return bad
}

// eachSpan cuts count elements, from first on, into spans whose element i has the scale scales[i/run].
func (g *ScaleGrid) eachSpan(first, count int, visit func(from, to int, scales []float32, run int)) {
	mustHoldRun(g.elements, first, count)
	row := g.walk[len(g.walk)-1]
	for from := 0; from < count; {
		scale, position := 0, first+from
		column := position % row.Length
		for _, axis := range slices.Backward(g.walk) {
			scale += position % axis.Length / axis.Block * axis.Stride
			position /= axis.Length
		}
		length := min(row.Length-column, count-from)
		if into := column % row.Block; into > 0 {
			length = min(length, row.Block-into)
		}
		visit(from, from+length, g.values[scale:], row.Block)
		from += length
	}
}

func mustHoldRun(elements, first, count int) {
	if first < 0 || count > elements-first {
		panic(fmt.Sprintf("quant: %d elements from %d on lie outside a weight of %d", count, first, elements))
	}
}

// elementCount multiplies a shape out, and reports whether it is one that a tensor can have.
func elementCount(shape []int) (int, bool) {
	const limit = math.MaxInt / 8
	count := 1
	for _, length := range shape {
		if length < 0 || length > 0 && count > limit/length {
			return 0, false
		}
		count *= length
	}
	return count, true
}

func ceilDiv(a, b int) int { return a/b + min(a%b, 1) }
