// Package architecture says which module of a transformers model each stored tensor is loaded into, and what kind of
// module that is. It covers the model types of one version of transformers, whether or not requant can run them.
package architecture

import (
	"maps"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/checkpoint"
)

// Architecture is a model type under one config. It is not safe for concurrent use.
type Architecture struct {
	// Type is the config's model_type.
	Type string

	// classes can all load the checkpoint. The one that the config names is first.
	classes   []*class
	locations map[string]Location
}

// Location is where transformers puts a stored tensor.
type Location struct {
	Kind Kind
	// Paths name its module in the class that the config names, or else in the first class that has one.
	// There are several if the tensor is split as it is loaded.
	Paths []string
	// OtherPaths name it in the other classes, such as the base model without a head.
	OtherPaths []string
	// IsLoaded says that the class which the config names has the module.
	IsLoaded bool
	// IsStacked says that the tensor is one expert's matrix, and IsRegrouped that it is split, joined or permuted.
	IsStacked, IsRegrouped bool
}

// usualClasses are the auto classes that a checkpoint is likeliest to be loaded with if its config names no class.
var usualClasses = []string{"AutoModelForImageTextToText", "AutoModelForSeq2SeqLM", "AutoModelForCausalLM", "AutoModel"}

// Of returns nil if the config's model type is not in the table, or if the checkpoint brings its own class for it.
func Of(config *checkpoint.Config) *Architecture {
	a := &Architecture{Type: modelType(config), locations: map[string]Location{}}
	entry, found := lookUp[typeEntry]("type", a.Type)
	if !found {
		return nil
	}
	var named []string
	_, _ = config.Get("architectures", &named) // a value of the wrong type names no class
	named = slices.DeleteFunc(named, func(name string) bool { return !slices.Contains(entry.Classes, name) })
	if _, hasOwnCode := config.Raw("auto_map"); hasOwnCode && len(named) == 0 {
		return nil
	}
	for _, auto := range usualClasses {
		named = append(named, entry.Auto[auto])
	}
	added := map[string]bool{}
	for _, name := range append(named, entry.Classes...) {
		if !added[name] && slices.Contains(entry.Classes, name) {
			a.classes, added[name] = append(a.classes, newClass(name, config)), true
		}
	}
	return a
}

// inFirstExpert returns the name that an expert's tensor has in expert 0, and any other name as it is.
func inFirstExpert(name string) string {
	block, rest, _ := strings.Cut(name, ".experts.")
	if number, inner, _ := strings.Cut(rest, "."); isIndex(number) {
		return block + ".experts.0." + inner
	}
	return name
}

// Locate finds the module of a stored tensor, such as "model.layers.0.mlp.up_proj.weight".
func (a *Architecture) Locate(name string) Location {
	// A mixture has tens of thousands of matrices, and all of a block's experts are stacked into one module.
	first := inFirstExpert(name)
	location, found := a.locations[first]
	if !found {
		location = a.locate(first)
		a.locations[first] = location
	}
	if first == name || location.IsStacked {
		return location
	}
	return a.locate(name)
}

func (a *Architecture) locate(name string) Location {
	location := a.classes[0].locate(name)
	location.IsLoaded = location.Kind != Unknown
	for _, c := range a.classes[1:] {
		switch other := c.locate(name); {
		case other.Kind == Unknown:
		case location.Kind == Unknown:
			location = other
		default:
			location.OtherPaths = append(location.OtherPaths, other.Paths...)
		}
	}
	return location
}

// Unstored lists the linear layers that a checkpoint may lack: the heads of every class, and layers with tied weights.
// In their paths, # stands for any index.
func (a *Architecture) Unstored() []string {
	paths := map[string]bool{}
	for _, c := range a.classes {
		for path, kind := range c.kinds {
			if kind == Head || kind == Tied {
				paths[path] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(paths))
}

// Output returns the path of the output head of the class that the config names, or "" if it has none.
func (a *Architecture) Output() string { return a.classes[0].output }

// InitNeedsWeights reports whether transformers fails to build the model from layers that have no tensor named weight.
func (a *Architecture) InitNeedsWeights() bool { return a.classes[0].initNeedsWeights }

// HasParts reports whether the model is made of several, such as an encoder and a decoder, which may be called apart.
func (a *Architecture) HasParts() bool {
	return slices.ContainsFunc(a.classes, func(c *class) bool { return c.hasParts })
}

// SplitParts has an entry for each rule that splits a tensor named weight: the end of the first part's name.
func (a *Architecture) SplitParts() (parts []string) {
	for _, r := range a.classes[0].rules {
		if r.Action == regroup && len(r.To) > 1 && strings.HasSuffix(r.From[0], `.weight(?!\w)`) {
			parts = append(parts, r.To[0])
		}
	}
	return parts
}

// NeedsF32 reports whether the model computes in F32 with a stored tensor, whatever its own dtype.
func (a *Architecture) NeedsF32(name string) bool {
	c := a.classes[0]
	if len(c.float32) == 0 {
		return false
	}
	names, _ := rename(c.rules, name)
	return slices.ContainsFunc(c.float32, func(part string) bool { return strings.Contains(names[0], part) })
}
