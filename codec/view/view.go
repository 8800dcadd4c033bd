// Package view shows a model's weights under other names, in another order or in other groups. Nothing is read or
// copied. A view shares the checkpoint of its model, and is not closed itself.
package view

import (
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
)

// Overlay returns m with top's weights in place of those of the same names. It is valid while both are open.
func Overlay(m, top *codec.Model) *codec.Model {
	weights := slices.Clone(m.Weights())
	for i, weight := range weights {
		if replacement, found := top.Weight(weight.Name); found {
			weights[i] = replacement
		}
	}
	return m.WithWeights(weights)
}

// baseNaming is how a family names its base model, and the embedding and the blocks in that.
type baseNaming struct{ prefix, embedding, blocks string }

var baseNamings = []baseNaming{
	{codec.BasePrefix, "embed_tokens.weight", "layers."},
	{"transformer.", "wte.weight", "h."},
}

// NamedLike returns m with names that have the base model's prefix, or lack it, as those of other do.
func NamedLike(m, other *codec.Model) *codec.Model {
	for _, base := range baseNamings {
		_, isBare := m.Weight(base.embedding)
		if _, otherIsBare := other.Weight(base.embedding); isBare == otherIsBare {
			continue
		}
		weights := slices.Clone(m.Weights())
		for i, weight := range weights {
			_, isInBase := other.Weight(base.prefix + weight.Name)
			switch {
			case !isBare:
				weights[i] = weight.Renamed(strings.TrimPrefix(weight.Name, base.prefix))
			case isInBase || strings.HasPrefix(weight.Name, base.blocks):
				weights[i] = weight.Renamed(base.prefix + weight.Name)
			}
		}
		return m.WithWeights(weights)
	}
	return m
}

// modelType returns "" for a config that names none.
func modelType(m *codec.Model) (name string) {
	_, _ = m.Checkpoint.Config.Get("model_type", &name) // a value that is not a string names no family
	return name
}
