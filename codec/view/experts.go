package view

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
)

// ExpertLayout says how a family fuses the experts of a block. The fused tensors are gate_up_proj (or up_proj, with
// no gate) and down_proj, in a module named experts that may be anywhere. Each may have a _bias beside it.
type ExpertLayout struct {
	// Names are those of experts that are stored apart.
	Names ExpertNames
	Order ExpertOrder
	// Interleaved says that gate and up take turns among the outputs of gate_up_proj, and so stay one matrix of
	// that name. Otherwise gate is the first half.
	Interleaved bool
}

// ExpertNames name an expert's projections. A fused mixture named mlp is renamed to Module.
type ExpertNames struct{ Module, Gate, Up, Down string }

// ExpertOrder is the order of the axes of a fused tensor.
type ExpertOrder uint8

// The orders.
const (
	// OutputsFirst is [experts, outputs, inputs].
	OutputsFirst ExpertOrder = iota
	// InputsFirst is [experts, inputs, outputs].
	InputsFirst
	// EitherOrder is told from the shapes, as Qwen3-VL is published in one order and saved again in the other.
	EitherOrder
)

const (
	fusedGateUp = "gate_up_proj"
	fusedDown   = "down_proj"
)

var fusedExperts = regexp.MustCompile(`^(.*\.experts\.)(gate_up_proj|up_proj|down_proj)(_bias)?$`)

// SplitExperts returns the model with its fused experts seen as a weight [outputs, inputs], and perhaps a bias,
// for each expert and projection, where their format allows. Reading one touches no other expert.
func SplitExperts(m *codec.Model, layout ExpertLayout) *codec.Model {
	if layout.Interleaved {
		m = interleaveGates(m)
	}
	if !slices.ContainsFunc(m.Weights(), func(w *codec.Weight) bool { return fusedExperts.MatchString(w.Name) }) {
		return m
	}
	if layout.Order == EitherOrder {
		layout.Order = storedOrder(m)
	}
	var weights []*codec.Weight
	for _, whole := range m.Weights() {
		weights = append(weights, layout.split(whole)...)
	}
	return m.WithWeights(weights)
}

func (l ExpertLayout) split(whole *codec.Weight) []*codec.Weight {
	if strings.HasSuffix(whole.Name, ".mlp.gate.weight") {
		return []*codec.Weight{whole.Renamed(l.inModule(whole.Name))}
	}
	match := fusedExperts.FindStringSubmatch(whole.Name)
	if match == nil {
		return []*codec.Weight{whole}
	}
	experts, fused, isBias := l.inModule(match[1]), match[2], match[3] != ""
	projections := l.projections(fused)
	split, axis, suffix := whole.SplitRows, 1, codec.WeightSuffix
	switch {
	case isBias:
		split, suffix = whole.SplitVectors, codec.BiasSuffix
	case l.Order == InputsFirst:
		split, axis = whole.SplitColumns, 2
	}
	if len(whole.Shape) <= axis || whole.Shape[axis]%len(projections) != 0 {
		return []*codec.Weight{whole}
	}
	parts, isSplit := split(whole.Shape[axis] / len(projections))
	if !isSplit {
		return []*codec.Weight{whole}
	}
	for i, part := range parts {
		part.Name = fmt.Sprintf("%s%d.%s%s", experts, i/len(projections), projections[i%len(projections)], suffix)
	}
	return parts
}

// inModule renames the mixture in a path.
func (l ExpertLayout) inModule(path string) string {
	if l.Names.Module == "" {
		return path
	}
	return strings.Replace(path, ".mlp.", "."+l.Names.Module+".", 1)
}

// projections names the parts of one expert's outputs in a fused tensor.
func (l ExpertLayout) projections(fused string) []string {
	switch {
	case fused == fusedDown:
		return []string{l.Names.Down}
	case fused != fusedGateUp:
		return []string{l.Names.Up}
	case l.Interleaved:
		return []string{fusedGateUp}
	}
	return []string{l.Names.Gate, l.Names.Up}
}

// storedOrder looks for the hidden state's axis in every fused tensor. One of gate_up_proj and down_proj may be
// square, and so fit both orders, but never both.
func storedOrder(m *codec.Model) ExpertOrder {
	var hidden int
	_, _ = m.TextConfig().Get("hidden_size", &hidden) // a bad value is reported with the rest of the config
	for _, weight := range m.Weights() {
		match := fusedExperts.FindStringSubmatch(weight.Name)
		if match == nil || len(weight.Shape) != 3 {
			continue
		}
		axis := 2
		if match[2] == fusedDown {
			axis = 1
		}
		if weight.Shape[axis] != hidden && weight.Shape[3-axis] == hidden {
			return InputsFirst
		}
	}
	return OutputsFirst
}
