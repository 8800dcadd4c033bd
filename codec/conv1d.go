package codec

import (
	"regexp"
	"slices"

	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// Some families keep their projections in Conv1D modules, whose weights are [inputs, outputs].
// 4-bit quantizers replace those by linear layers, and so store them as [outputs, inputs].
var (
	conv1DFamilies = []string{"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}
	conv1DWeight   = regexp.MustCompile(`\.(c_attn|q_attn|c_proj|c_fc)\.weight$`)
)

func (m *Model) isPackedConv1D(name string) bool {
	weight, found := m.byName[name]
	if !found || !weight.IsInt4() && weight.Format != FormatNF4 || !conv1DWeight.MatchString(name) {
		return false
	}
	var family string
	_, _ = m.Checkpoint.Config.Get("model_type", &family) // any other value is none of those families
	return slices.Contains(conv1DFamilies, family)
}

// WithDenseConv1D returns a view of m in which quantized Conv1D weights have the order of dense ones.
func (m *Model) WithDenseConv1D() *Model { return m.transposing(m.isPackedConv1D) }

// WithConv1DLike returns a view of m in which Conv1D weights have the order that they have in other.
func (m *Model) WithConv1DLike(other *Model) *Model {
	return m.transposing(func(name string) bool { return m.isPackedConv1D(name) != other.isPackedConv1D(name) })
}

func (m *Model) transposing(picks func(name string) bool) *Model {
	flipped := &Model{byName: map[string]*Weight{}}
	for _, weight := range m.weights {
		if len(weight.Shape) == 2 && weight.IsFloat() && picks(weight.Name) {
			view := *weight
			view.Shape, view.storage = []int{weight.Shape[1], weight.Shape[0]}, swappedAxes{weight}
			flipped.byName[view.Name] = &view
		}
	}
	if len(flipped.byName) == 0 {
		return m
	}
	return m.Overlay(flipped)
}

// swappedAxes is the storage of a transposed view. Its decoder holds the whole matrix as F32.
type swappedAxes struct{ original *Weight }

func (swappedAxes) span(*Weight, int, int) (from, to int) { return 0, 0 }

func (t swappedAxes) decoder(*Weight) (Decoder, error) {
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
	return denseDecoder{tensor.F32, floatBytes(values)}, nil
}
