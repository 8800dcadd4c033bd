package view

import (
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
)

// KimiLayers gives Kimi K2.5's decoder its published names. transformers 5 saves its layers as "blocks",
// the name of the vision tower's, and only transformers loads them again.
func KimiLayers(m *codec.Model) *codec.Model {
	if modelType(m) != "kimi_k25" {
		return m
	}
	weights := slices.Clone(m.Weights())
	for i, weight := range weights {
		if rest, isBlock := strings.CutPrefix(weight.Name, "language_model.model.blocks."); isBlock {
			weights[i] = weight.Renamed("language_model.model.layers." + rest)
		}
	}
	return m.WithWeights(weights)
}
