package codec

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// ExpertNames are the names under which a family's loaders expect experts that are stored apart.
type ExpertNames struct{ Module, Gate, Up, Down string }

// SplitExperts returns the model with its fused expert tensors, dense or FP8, seen as one matrix for each expert
// and projection. Those are gate_up_proj [experts, 2*width, hidden], gate rows first, and down_proj
// [experts, hidden, width]. Nothing is read or copied, and the two models share one checkpoint.
func (m *Model) SplitExperts(names ExpertNames) *Model {
	if !slices.ContainsFunc(m.weights, func(w *Weight) bool { return len(w.Shape) == 3 }) {
		return m
	}
	split := *m
	split.weights, split.byName = nil, map[string]*Weight{}
	for _, whole := range m.weights {
		for _, weight := range names.split(whole) {
			if split.byName[weight.Name] != nil {
				return m // stored both ways, which the check against the config reports
			}
			split.weights, split.byName[weight.Name] = append(split.weights, weight), weight
		}
	}
	return &split
}

func (n ExpertNames) split(whole *Weight) []*Weight {
	block, rest, _ := strings.Cut(whole.Name, ".mlp.")
	block += "." + n.Module + "."
	projections := map[string][]string{"experts.gate_up_proj": {n.Gate, n.Up}, "experts.down_proj": {n.Down}}[rest]
	fp8, isFP8 := whole.storage.(fp8Storage)
	_, isDense := whole.storage.(Dense)
	switch {
	case rest == "gate.weight":
		router := *whole
		router.Name = block + rest
		return []*Weight{&router}
	case projections == nil || !isDense && !isFP8 || len(whole.Shape) != 3 || whole.Elements() == 0 || whole.Shape[1]%len(projections) != 0:
		return []*Weight{whole}
	}
	rows := whole.Shape[1] / len(projections)
	grid := sync.OnceValues(func() (*quant.ScaleGrid, error) { return fp8.grid(whole) })
	var weights []*Weight
	for i := range whole.Shape[0] * len(projections) {
		part := *whole
		part.Name = fmt.Sprintf("%sexperts.%d.%s%s", block, i/len(projections), projections[i%len(projections)], weightSuffix)
		part.Shape, part.Parts = []int{rows, whole.Shape[2]}, slices.Clone(whole.Parts)
		if part.Parts[0] = whole.Parts[0].Rows(i*rows, rows); i > 0 {
			part.Parts = part.Parts[:1] // the scales are counted once
		}
		if isFP8 {
			part.storage = fp8Rows{fp8.format, grid, i * rows, fp8.tile(whole.Shape, rows)}
		}
		weights = append(weights, &part)
	}
	return weights
}

// tile returns the largest block that has one scale wherever it lies in a matrix of so many rows, cut from a fused weight.
func (s fp8Storage) tile(shape []int, rows int) []int {
	// reach is how far along an axis one scale holds.
	reach := func(axis int) int {
		switch blocked := axis - (len(s.scaleShape) - len(s.block)); {
		case axis >= len(s.scaleShape) || s.scaleShape[axis] == 1:
			return shape[axis]
		case blocked >= 0:
			return s.block[blocked]
		}
		return 1
	}
	height := reach(1)
	if rows < shape[1] { // the cut may fall inside a block
		for other := rows; other != 0; {
			height, other = other, height%other
		}
	}
	return []int{height, reach(2)}
}

// fp8Rows is a run of rows of a fused FP8 weight.
type fp8Rows struct {
	format    quant.FP8Format
	wholeGrid func() (*quant.ScaleGrid, error)
	firstRow  int
	block     []int
}

func (s fp8Rows) load(w *Weight, rounding tensor.DType) (*quant.FP8, error) {
	whole, err := s.wholeGrid()
	if err != nil {
		return nil, err
	}
	rows, columns := w.Shape[0], w.Shape[1]
	scaleShape := []int{ceilDiv(rows, s.block[0]), ceilDiv(columns, s.block[1])}
	scales := slices.Repeat([]float32{1}, scaleShape[0]*scaleShape[1])
	for i := range scales {
		row, column := i/scaleShape[1]*s.block[0], i%scaleShape[1]*s.block[1]
		whole.Apply((s.firstRow+row)*columns+column, scales[i:i+1])
	}
	grid, err := quant.NewScaleGrid(w.Shape, scaleShape, scales, s.block)
	return &quant.FP8{Format: s.format, Codes: w.codes(), Grid: grid, Dims: w.Shape, Rounding: rounding}, err
}

func (s fp8Rows) packed(w *Weight) (tensor.Packed, error) { return s.load(w, w.DType) }

func (s fp8Rows) decoder(w *Weight) (Decoder, error) {
	codes, err := s.load(w, tensor.F32)
	return fp8Decoder{codes}, err
}
