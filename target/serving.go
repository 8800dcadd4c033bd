package target

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/model"
)

// tensorParallelNote says, from shapes alone, over how many GPUs vLLM can split the quantized layers.
// fits reports whether the format can store one GPU's part of a layer.
func (c *linearChoice) tensorParallelNote(spec *model.Spec, fits func(part model.Linear) bool) string {
	const mostRanks = 16
	linears := slices.DeleteFunc(spec.Linears(), func(l model.Linear) bool {
		return !c.quantized[l.Module+codec.WeightSuffix]
	})
	var sizes []string
	for ranks := 1; ranks <= mostRanks; ranks++ {
		if canSplit(spec, linears, ranks, fits) {
			sizes = append(sizes, strconv.Itoa(ranks))
		}
	}
	return "The shapes suit vLLM's tensor-parallel sizes: " + cmp.Or(strings.Join(sizes, ", "), "none") + "."
}

// canSplit reports whether a number of ranks divides the heads and the vocabulary, and the layers into parts that fit.
func canSplit(spec *model.Spec, linears []model.Linear, ranks int, fits func(part model.Linear) bool) bool {
	if spec.Heads%ranks != 0 || spec.KVHeads%ranks != 0 && ranks%spec.KVHeads != 0 {
		return false
	}
	// vLLM pads the vocabulary, and then gives each rank an equal number of the embedding's rows.
	const padding = 64
	if padded := (spec.Vocabulary + padding - 1) / padding * padding; padded%ranks != 0 {
		return false
	}
	for _, part := range linears {
		width, sharers := &part.Outputs, ranks
		switch {
		case isNamed(part, "o_proj", "down_proj", "w2"): // the last of each branch is shared by its inputs
			width = &part.Inputs
		case isNamed(part, "k_proj", "v_proj"): // a head is repeated, never cut
			sharers = min(ranks, spec.KVHeads)
		case isReplicated(part):
			sharers = 1
		}
		if *width%sharers != 0 {
			return false
		}
		*width /= sharers
		if !fits(part) {
			return false
		}
	}
	return true
}

// isReplicated reports whether every rank holds all of a layer.
func isReplicated(linear model.Linear) bool {
	return isNamed(linear, "q_a_proj", "kv_a_proj_with_mqa", "per_layer_input_gate", "per_layer_projection")
}

func isNamed(linear model.Linear, names ...string) bool {
	return slices.Contains(names, linear.Module[strings.LastIndexByte(linear.Module, '.')+1:])
}
