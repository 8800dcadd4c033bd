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

// baseNaming is how a family names its base model, and the embedding and the blocks in that.
type baseNaming struct{ prefix, embedding, blocks string }

var baseNamings = []baseNaming{{BasePrefix, "embed_tokens.weight", "layers."}, {"transformer.", "wte.weight", "h."}}

// NamedLike returns a view of m whose weights have the base model's prefix, or lack it, as those of other do.
// The two share one checkpoint.
func (m *Model) NamedLike(other *Model) *Model {
	for _, base := range baseNamings {
		if isBare := m.byName[base.embedding] != nil; isBare != (other.byName[base.embedding] != nil) {
			return m.togglePrefix(base, isBare, other)
		}
	}
	return m
}

func (m *Model) togglePrefix(base baseNaming, isBare bool, other *Model) *Model {
	view := *m
	view.weights, view.byName = nil, map[string]*Weight{}
	for _, weight := range m.weights {
		renamed := *weight
		if !isBare {
			renamed.Name = strings.TrimPrefix(weight.Name, base.prefix)
		} else if _, isInBase := other.byName[base.prefix+weight.Name]; isInBase || strings.HasPrefix(weight.Name, base.blocks) {
			renamed.Name = base.prefix + weight.Name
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
