package quant

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// array is a dense tensor on which the grid's definition is carried out literally.
type array struct {
	shape  []int
	values []float32
}

func product(shape []int) int {
	count := 1
	for _, length := range shape {
		count *= length
	}
	return count
}

// repeat copies each slice along an axis some times, and keeps at most limit of the copies.
func (a array) repeat(axis, times, limit int) array {
	inner, result := product(a.shape[axis+1:]), array{shape: slices.Clone(a.shape)}
	result.shape[axis] = min(a.shape[axis]*times, limit)
	for outer := range product(a.shape[:axis]) {
		for i := range result.shape[axis] {
			result.values = append(result.values, a.values[(outer*a.shape[axis]+i/times)*inner:][:inner]...)
		}
	}
	return result
}

// expand returns a scale for each element, or false if the definition refuses the shapes.
func expand(weightShape []int, scale array, block []int) ([]float32, bool) {
	if len(block) > 0 {
		for axis, times := range append(slices.Repeat([]int{1}, len(scale.shape)-len(block)), block...) {
			scale = scale.repeat(axis, times, weightShape[axis])
		}
	}
	scale.shape = slices.Concat(scale.shape, slices.Repeat([]int{1}, len(weightShape)-len(scale.shape)))
	for axis, length := range weightShape {
		if scale.shape[axis] != 1 && scale.shape[axis] != length {
			return nil, false
		}
		scale = scale.repeat(axis, length/max(scale.shape[axis], 1), length)
	}
	return scale.values, true
}

// randomGrid returns shapes that mostly fit.
func randomGrid(r *rand.Rand) (weightShape []int, scale array, block []int) {
	weightShape = make([]int, r.IntN(5))
	for i := range weightShape {
		weightShape[i] = 1 + r.IntN(6)
	}
	if len(weightShape) > 0 {
		weightShape[len(weightShape)-1] = pick(r, 0, 1, 5, 32, 70, 128, 200)
	}
	scale.shape = make([]int, max(r.IntN(len(weightShape)+1), r.IntN(len(weightShape)+1)))
	blocked := r.IntN(len(scale.shape) + 1)
	for i := range scale.shape {
		size := 1
		if i >= len(scale.shape)-blocked {
			size = pick(r, 1, 2, 3, 16, 24, 32, 128)
			block = append(block, size)
		}
		fit := (weightShape[i] + size - 1) / size
		scale.shape[i] = pick(r, fit, fit, fit, fit, fit, 1, fit+2, max(fit-1, 0))
	}
	scale.values = normals(r, product(scale.shape), 1)
	return weightShape, scale, block
}

func TestScaleGridMatchesRepeatAndCrop(t *testing.T) {
	accepted := 0
	const trials = 3000
	for seed := range trials {
		r := seeded(seed)
		weightShape, scale, block := randomGrid(r)
		name := fmt.Sprint(weightShape, scale.shape, block)
		scales, ok := expand(weightShape, scale, block)
		grid, err := NewScaleGrid(weightShape, scale.shape, scale.values, block)
		if ok != (err == nil) || !ok && CheckScaleGrid(weightShape, scale.shape, block) == nil {
			t.Fatalf("%s: fits = %v, but the error is %v", name, ok, err)
		}
		if !ok {
			continue
		}
		accepted++
		mustEqual(t, scalesByAxes(grid, len(scales)), scales, name, "Axes")
		for range 3 {
			first, end := randomRun(r, len(scales))
			got := normals(r, end-first, 1)
			want := slices.Clone(got)
			for i := range want {
				want[i] *= scales[first+i]
			}
			grid.Apply(first, got)
			mustEqual(t, got, want, name, first)
		}
	}
	if accepted < trials/2 || accepted == trials {
		t.Errorf("%d of %d grids fit, so the test is lopsided", accepted, trials)
	}
}

// scalesByAxes looks scales up as a GPU kernel does.
func scalesByAxes(grid *ScaleGrid, count int) []float32 {
	scales := make([]float32, count)
	for i := range scales {
		index, rest := 0, i
		for _, axis := range slices.Backward(grid.Axes()) {
			index += rest % axis.Length / axis.Block * axis.Stride
			rest /= axis.Length
		}
		scales[i] = grid.Values()[index]
	}
	return scales
}

func TestScaleOfOneElement(t *testing.T) {
	square := []int{128, 128}
	for _, c := range []struct {
		name                 string
		weight, scale, block []int
		row, column, want    int
	}{
		{"short edge block", []int{576, 256}, []int{5, 2}, square, 575, 255, 9},
		{"block size is not rows over scales", []int{1000, 128}, []int{8, 1}, square, 127, 0, 0},
		{"second block", []int{1000, 128}, []int{8, 1}, square, 128, 0, 1},
		{"surplus scales are skipped", []int{256, 256}, []int{4, 4}, square, 128, 128, 5},
		{"a vector scales rows", []int{4, 4}, []int{4}, nil, 1, 3, 1},
		{"a huge block", []int{4, 4}, []int{4, 1}, []int{1, math.MaxInt}, 2, 3, 2},
	} {
		scales := make([]float32, product(c.scale))
		for i := range scales {
			scales[i] = float32(i)
		}
		grid, err := NewScaleGrid(c.weight, c.scale, scales, c.block)
		if err != nil {
			t.Fatal(c.name, err)
		}
		got := []float32{1}
		grid.Apply(c.row*c.weight[1]+c.column, got)
		mustEqual(t, got, []float32{float32(c.want)}, c.name)
	}
}

func TestCheckScaleGrid(t *testing.T) {
	square := []int{128, 128}
	for _, c := range []struct {
		weight, scale, block []int
		refusal              string
	}{
		{[]int{576, 256}, []int{5, 2}, square, ""},
		{[]int{3, 130, 100}, []int{3, 2, 1}, square, ""},
		{[]int{3, 130, 100}, []int{1, 2, 1}, square, ""},
		{[]int{8, 8}, nil, nil, ""},
		{[]int{256, 256}, []int{4, 4}, square, "axis 0 has 4 scales but needs only 2"},
		{[]int{256, 100}, []int{2, 2}, square, "axis 1 has 2 scales but needs only 1"},
		{[]int{576, 256}, []int{4, 2}, square, "axis 0 has 4 scales but needs 5"},
		{[]int{256, 256}, []int{1, 1}, square, "needs 2"},
		{[]int{4, 8}, []int{8}, nil, "axis 0 has 8 scales but needs 4"},
		{[]int{4}, []int{1, 1}, nil, "more axes than the weight"},
		{[]int{4, 4}, []int{1}, square, "more axes than the scale"},
		{[]int{4, 4}, []int{1, 1}, []int{0, 4}, "must be positive"},
		{[]int{-4, 4}, []int{1}, nil, "negative or too large"},
		{[]int{1 << 40, 1 << 40}, []int{1}, nil, "negative or too large"},
	} {
		err := CheckScaleGrid(c.weight, c.scale, c.block)
		if (err == nil) != (c.refusal == "") {
			t.Errorf("%+v: got %v", c, err)
		}
		for _, part := range []string{c.refusal, fmt.Sprint(c.weight), fmt.Sprint(c.scale)} {
			if err != nil && !strings.Contains(err.Error(), part) {
				t.Errorf("%q lacks %q", err, part)
			}
		}
	}
	if _, err := NewScaleGrid([]int{4, 4}, []int{4}, make([]float32, 3), nil); err == nil {
		t.Error("a scale with too few values was accepted")
	}
}
