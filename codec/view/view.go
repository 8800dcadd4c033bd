// Package view shows a model's weights under other names, in another order or in other groups. Nothing is read or
// copied. A view shares the checkpoint of its model, and is not closed itself.
package view

import (
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
)

// Overlay returns m with the weights that top holds in place of those of the same names. It is valid while both are open.
func Overlay(m, top *codec.Model) *codec.Model {
	weights := slices.Clone(m.Weights())
	for i, weight := range weights {
		if replacement, found := top.Weight(weight.Name); found {
			weights[i] = replacement
		}
	}
	return m.WithWeights(weights)
}

// NamedLike returns m with names that have codec.BasePrefix, or lack it, as those of other do.
func NamedLike(m, other *codec.Model) *codec.Model {
	if m.IsBare() == other.IsBare() {
		return m
	}
	weights := slices.Clone(m.Weights())
	for i, weight := range weights {
		_, isInBase := other.Weight(codec.BasePrefix + weight.Name)
		switch {
		case !m.IsBare():
			weights[i] = weight.Renamed(strings.TrimPrefix(weight.Name, codec.BasePrefix))
		case isInBase || strings.HasPrefix(weight.Name, "layers."):
			weights[i] = weight.Renamed(codec.BasePrefix + weight.Name)
		}
	}
	return m.WithWeights(weights)
}
