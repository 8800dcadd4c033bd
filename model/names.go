package model

import (
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/model/parts"
)

// otherRoots are what transformers 4 and 5 put before a decoder's weights, other than its family's usual prefix:
// nothing in a base model, the prefix that models have in memory, and the rest in wrappers with and without
// a head.
var otherRoots = []string{
	"", parts.UsualRoot,
	"model.language_model.", "language_model.model.", "language_model.", "model.text_model.", "text_model.",
}

// nestedHeadName is the head of wrappers that were first saved around a whole language model.
const nestedHeadName = "language_model." + HeadName

// nameAsStored gives a spec the names that a checkpoint has for its decoder and its head.
func nameAsStored(spec *Spec, m *codec.Model) {
	has := func(name string) bool {
		_, found := m.Weight(name)
		return found
	}
	// The final norm stands in for a tied embedding that is stored as the head alone.
	roots := append([]string{spec.Root}, otherRoots...)
	holdsDecoder := func(root string) bool { return has(root+spec.EmbeddingName) || has(root+spec.FinalNorm.Weight) }
	if i := slices.IndexFunc(roots, holdsDecoder); i >= 0 {
		spec.Root = roots[i]
	}
	if has(nestedHeadName) {
		spec.HeadName = nestedHeadName
	}
	// Some embedding models are saved from the base class, but name the class of the model that they were made from.
	_, canGenerate := find(spec, m, spec.HeadName)
	switch spec.Task {
	case parts.Generate:
		spec.Headless = !canGenerate && spec.Root == ""
	case parts.Embed:
		spec.Headless = !has(spec.HeadName)
	case parts.Classify:
		spec.Headless = true
	}
}

// StoredEmbedding finds the table of token embeddings by its usual names, in a model of any architecture.
func StoredEmbedding(m *codec.Model) (*codec.Weight, bool) {
	for _, root := range otherRoots {
		if weight, found := m.Weight(root + strings.TrimPrefix(EmbeddingName, parts.UsualRoot)); found {
			return weight, true
		}
	}
	return nil, false
}

// IsHead reports whether a weight's name is one that the output head has.
func IsHead(name string) bool { return name == HeadName || name == nestedHeadName }
