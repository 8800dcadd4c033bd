package view

import (
	"regexp"
	"slices"

	"github.com/requant-project/requant/codec"
)

// Some families keep their projections in Conv1D modules, whose weights are [inputs, outputs].
// 4-bit quantizers replace those by linear layers, and so store them as [outputs, inputs].
var (
	conv1DFamilies = []string{"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}
	conv1DWeight   = regexp.MustCompile(`\.(c_attn|q_attn|c_proj|c_fc)\.weight$`)
)

func isPackedConv1D(m *codec.Model, name string) bool {
	weight, found := m.Weight(name)
	return found && weight.Traits().Bits == 4 && conv1DWeight.MatchString(name)
}

// DenseConv1D returns m with its quantized Conv1D weights in the order of dense ones.
func DenseConv1D(m *codec.Model) *codec.Model {
	return transposeConv1D(m, func(name string) bool { return isPackedConv1D(m, name) })
}

// Conv1DAsLinear returns m with the picked Conv1D weights in the order of linear layers, and the others as dense ones.
func Conv1DAsLinear(m *codec.Model, picks func(name string) bool) *codec.Model {
	return transposeConv1D(m, func(name string) bool { return isPackedConv1D(m, name) != picks(name) })
}

// Conv1DLike returns m with its Conv1D weights in the order that they have in other.
func Conv1DLike(m, other *codec.Model) *codec.Model {
	return Conv1DAsLinear(m, func(name string) bool { return isPackedConv1D(other, name) })
}

func transposeConv1D(m *codec.Model, picks func(name string) bool) *codec.Model {
	if !slices.Contains(conv1DFamilies, modelType(m)) {
		return m
	}
	weights := slices.Clone(m.Weights())
	for i, weight := range weights {
		if len(weight.Shape) == 2 && weight.IsFloat() && picks(weight.Name) {
			weights[i] = weight.Transposed()
		}
	}
	return m.WithWeights(weights)
}
