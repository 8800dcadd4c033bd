package view

import (
	"regexp"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/quant"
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
			view := *weight
			view.Shape, view.Storage = []int{weight.Shape[1], weight.Shape[0]}, transposed{weight}
			weights[i] = &view
		}
	}
	return m.WithWeights(weights)
}

// transposed is the Storage of a transposed matrix. Its decoder holds the whole matrix as F32.
type transposed struct{ original *codec.Weight }

func (transposed) Traits() codec.Traits { return codec.Dense{}.Traits() }

func (transposed) Span(*codec.Weight, int, int) (from, to int) { return 0, 0 }

func (t transposed) Decoder(*codec.Weight) (codec.Decoder, error) {
	original, err := t.original.Decoder()
	if err != nil {
		return nil, err
	}
	rows, columns := t.original.Shape[0], t.original.Shape[1]
	values, row := make([]float32, rows*columns), make([]float32, columns)
	for r := range rows {
		original.Decode(quant.Fast, row, r*columns)
		for c, value := range row {
			values[c*rows+r] = value
		}
	}
	return codec.FloatsDecoder(values), nil
}
