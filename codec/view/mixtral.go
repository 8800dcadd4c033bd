package view

import (
	"regexp"
	"slices"

	"github.com/requant-project/requant/codec"
)

// llm-compressor saves Mixtral's experts under the names that other families give them.
var (
	llamaStyleExpert  = regexp.MustCompile(`^(.*\.block_sparse_moe\.experts\.\d+\.)(gate|up|down)_proj\.weight$`)
	mixtralProjection = map[string]string{"gate": "w1", "up": "w3", "down": "w2"}
)

// MixtralExperts gives such experts Mixtral's own names.
func MixtralExperts(m *codec.Model) *codec.Model {
	if modelType(m) != "mixtral" {
		return m
	}
	weights := slices.Clone(m.Weights())
	for i, weight := range weights {
		if match := llamaStyleExpert.FindStringSubmatch(weight.Name); match != nil {
			weights[i] = weight.Renamed(match[1] + mixtralProjection[match[2]] + codec.WeightSuffix)
		}
	}
	if slices.Equal(weights, m.Weights()) {
		return m
	}
	view := m.WithWeights(weights)
	view.HasRenamedExperts = view != m
	return view
}
