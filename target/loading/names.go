package loading

import (
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/target/architecture"
)

// NamedLike gives a candidate's weights the source's names, where transformers loads both into the same parameter.
// Its versions save a wrapper's decoder and towers under different prefixes.
func NamedLike(candidate, source *codec.Model) *codec.Model {
	candidate = view.NamedLike(candidate, source)
	arch := architecture.Of(source.Checkpoint.Config)
	if arch == nil {
		return candidate
	}
	unmatched := map[string]string{}
	for _, weight := range source.Weights() {
		if _, found := candidate.Weight(weight.Name); !found {
			unmatched[loadedName(arch, weight.Name)] = weight.Name
		}
	}
	if len(unmatched) == 0 {
		return candidate
	}
	weights := slices.Clone(candidate.Weights())
	for i, weight := range weights {
		if name, found := unmatched[loadedName(arch, weight.Name)]; found {
			weights[i] = weight.Renamed(name)
		}
	}
	return candidate.WithWeights(weights)
}

// loadedName returns the name that a tensor has in transformers' memory, with its expert's number if it has one.
// A tensor that is regrouped there, or that only another class loads, keeps its stored name.
func loadedName(arch *architecture.Architecture, stored string) string {
	location := arch.Locate(stored)
	if len(location.Paths) != 1 || location.IsRegrouped || location.Kind != architecture.Unknown && !location.IsLoaded {
		return stored
	}
	if _, inExperts, found := strings.Cut(stored, ".experts."); found {
		block, _, _ := strings.Cut(location.Paths[0]+".", ".experts.")
		return block + ".experts." + inExperts
	}
	return location.Paths[0] + "." + stored[strings.LastIndexByte(stored, '.')+1:]
}
