package plan

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/model"
)

// serving works out, from shapes alone, how vLLM shares a model's quantized layers among GPUs.
type serving struct {
	config  *model.Spec
	linears []model.Linear
}

func (c *linearChoice) serving(config *model.Spec) serving {
	return serving{config, slices.DeleteFunc(config.Linears(), func(l model.Linear) bool { return !c.quantized[l.Module+weightSuffix] })}
}

// int4Note says over how many GPUs the layers split without cutting a group, and over how
// many the parts also fill the tiles of vLLM's fast kernel, Marlin.
func (s serving) int4Note(groupSize int) string {
	loads := func(parts []model.Linear) bool {
		return !slices.ContainsFunc(parts, func(part model.Linear) bool { return part.Inputs%groupSize != 0 || part.Outputs%8 != 0 })
	}
	fast := s.sizes(func(parts []model.Linear) bool { return loads(parts) && fillMarlinTiles(parts) })
	if fast == "" {
		return s.sizesNote(loads) + " At each, some layers need padding for its fast Marlin kernel, or a slower kernel."
	}
	return s.sizesNote(loads) + " Every layer suits its fast Marlin kernel at: " + fast + "."
}

// fp8BlockNote says over how many GPUs the layers split without cutting a block.
func (s serving) fp8BlockNote() string {
	return s.sizesNote(func(parts []model.Linear) bool {
		return !slices.ContainsFunc(parts, func(part model.Linear) bool {
			return !codec.FillsFP8Blocks(part.Inputs) || !codec.FillsFP8Blocks(part.Outputs) && !isReplicated(part)
		})
	})
}

func (s serving) sizesNote(suits func(parts []model.Linear) bool) string {
	return "The shapes suit vLLM's tensor-parallel sizes: " + cmp.Or(s.sizes(suits), "none") + "."
}

// sizes lists the numbers of ranks that divide the heads and the layers into parts that suit.
func (s serving) sizes(suits func(parts []model.Linear) bool) string {
	const mostRanks = 16
	var sizes []string
	for ranks := 1; ranks <= mostRanks; ranks++ {
		if parts, divides := s.share(ranks); divides && suits(parts) {
			sizes = append(sizes, strconv.Itoa(ranks))
		}
	}
	return strings.Join(sizes, ", ")
}

// share returns one rank's part of each layer.
func (s serving) share(ranks int) (parts []model.Linear, divides bool) {
	if s.config.Heads%ranks != 0 || s.config.KVHeads%ranks != 0 && ranks%s.config.KVHeads != 0 {
		return nil, false
	}
	// vLLM pads the vocabulary, and then gives each rank an equal number of the embedding's rows.
	const padding = 64
	if padded := (s.config.Vocabulary + padding - 1) / padding * padding; padded%ranks != 0 {
		return nil, false
	}
	for _, part := range s.linears {
		width, sharers := &part.Outputs, ranks
		switch {
		case isNamed(part, "o_proj", "down_proj", "w2"): // the last of each branch is shared by its inputs
			width = &part.Inputs
		case isNamed(part, "k_proj", "v_proj"): // a head is repeated, never cut
			sharers = min(ranks, s.config.KVHeads)
		case isReplicated(part):
			sharers = 1
		}
		if *width%sharers != 0 {
			return nil, false
		}
		*width /= sharers
		parts = append(parts, part)
	}
	return parts, true
}

// fillMarlinTiles reports whether Marlin takes the parts unpadded. Its tiles are 64 outputs by 128 inputs, or the
// other way round. Routed experts need 128 to divide the hidden size, and 64 their width.
func fillMarlinTiles(parts []model.Linear) bool {
	fused := map[string]model.Linear{}
	for _, part := range parts {
		if part.Role != model.Routed {
			module := cmp.Or(part.Fused, part.Module)
			part.Outputs += fused[module].Outputs
			fused[module] = part
		} else if isNamed(part, "up_proj", "w3") && (part.Outputs%64 != 0 || part.Inputs%128 != 0) {
			return false
		}
	}
	for _, part := range fused {
		if part.Outputs%64 != 0 || part.Inputs%64 != 0 || part.Outputs%128 != 0 && part.Inputs%128 != 0 {
			return false
		}
	}
	return true
}

// isReplicated reports whether every rank holds all of a layer.
func isReplicated(linear model.Linear) bool { return isNamed(linear, "q_a_proj", "kv_a_proj_with_mqa") }

func isNamed(linear model.Linear, names ...string) bool {
	return slices.Contains(names, linear.Module[strings.LastIndexByte(linear.Module, '.')+1:])
}
