package view

import (
	"fmt"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
)

// ExpertNames are the names under which a family's loaders expect experts that are stored apart.
type ExpertNames struct{ Module, Gate, Up, Down string }

// SplitExperts returns the model with its fused expert tensors seen as one matrix for each expert and projection,
// where their format allows. Those are gate_up_proj [experts, 2*width, hidden], gate rows first, and down_proj
// [experts, hidden, width].
func SplitExperts(m *codec.Model, names ExpertNames) *codec.Model {
	if !slices.ContainsFunc(m.Weights(), func(w *codec.Weight) bool { return len(w.Shape) == 3 }) {
		return m
	}
	var weights []*codec.Weight
	for _, whole := range m.Weights() {
		weights = append(weights, names.split(whole)...)
	}
	return m.WithWeights(weights)
}

func (n ExpertNames) split(whole *codec.Weight) []*codec.Weight {
	block, rest, _ := strings.Cut(whole.Name, ".mlp.")
	block += "." + n.Module + "."
	if rest == "gate.weight" {
		return []*codec.Weight{whole.Renamed(block + rest)}
	}
	projections := map[string][]string{"experts.gate_up_proj": {n.Gate, n.Up}, "experts.down_proj": {n.Down}}[rest]
	if projections == nil || len(whole.Shape) != 3 || whole.Shape[1]%len(projections) != 0 {
		return []*codec.Weight{whole}
	}
	matrices, isSplit := whole.SplitRows(whole.Shape[1] / len(projections))
	if !isSplit {
		return []*codec.Weight{whole}
	}
	for i, matrix := range matrices {
		expert, projection := i/len(projections), projections[i%len(projections)]
		matrix.Name = fmt.Sprintf("%sexperts.%d.%s%s", block, expert, projection, codec.WeightSuffix)
	}
	return matrices
}
