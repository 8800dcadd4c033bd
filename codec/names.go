package codec

import "strings"

// BasePrefix is what a model with a head puts before the names of its base model's weights.
const BasePrefix = "model."

// IsBare reports whether the weights are named as a base model saves them, without BasePrefix.
// transformers loads either naming into either class.
func (m *Model) IsBare() bool {
	_, hasBareEmbedding := m.byName["embed_tokens.weight"]
	return hasBareEmbedding
}

// NamedLike returns a view of m whose weights have BasePrefix, or lack it, as those of other do.
// The two share one checkpoint.
func (m *Model) NamedLike(other *Model) *Model {
	if m.IsBare() == other.IsBare() {
		return m
	}
	view := *m
	view.weights, view.byName = nil, map[string]*Weight{}
	for _, weight := range m.weights {
		renamed := *weight
		if !m.IsBare() {
			renamed.Name = strings.TrimPrefix(weight.Name, BasePrefix)
		} else if _, isInBase := other.byName[BasePrefix+weight.Name]; isInBase || strings.HasPrefix(weight.Name, "layers.") {
			renamed.Name = BasePrefix + weight.Name
		}
		if view.byName[renamed.Name] != nil {
			return m // stored under both names, which the comparison reports
		}
		view.weights = append(view.weights, &renamed)
		view.byName[renamed.Name] = &renamed
	}
	return &view
}

// IsInt4Bias reports whether a weight is the bias of a layer of 4-bit integers.
func (m *Model) IsInt4Bias(w *Weight) bool {
	module, isBias := strings.CutSuffix(w.Name, ".bias")
	if !isBias {
		return false
	}
	matrix, found := m.byName[module+weightSuffix]
	return found && matrix.IsInt4()
}
