package calibrate

import (
	"cmp"
	"slices"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

// statisticsBudget bounds the bytes of the sums that a device gathers at once. A block that has more, as one with many
// wide experts does, is run several times.
const statisticsBudget = 7 << 30

// placement says which of a group's devices works on each linear layer of a block. An expert is run and rounded at
// its home. Any other layer runs on all, and is rounded where the other readers of its input are.
type placement struct {
	spec    *model.Spec
	devices int
	// ranks holds the devices that round the layers outside the experts, by module.
	ranks map[string]int
}

// newPlacement gives each input, the costliest first, to the device that has the least work so far.
func newPlacement(spec *model.Spec, mappings []model.Mapping, devices int) placement {
	cost := func(mapping model.Mapping) int {
		outputs := widthOf(mapping) // for the Hessian's factor
		for _, linear := range mapping.Consumers {
			if linear.Role != model.Routed {
				outputs += linear.Outputs
			}
		}
		return widthOf(mapping) * outputs
	}
	byCost := func(x, y model.Mapping) int { return cmp.Compare(cost(y), cost(x)) }
	p, work := placement{spec, devices, map[string]int{}}, make([]int, devices)
	for _, mapping := range slices.SortedStableFunc(slices.Values(mappings), byCost) {
		if mapping.Expert == model.AllTokens {
			rank := slices.Index(work, slices.Min(work))
			work[rank] += cost(mapping)
			for _, linear := range mapping.Consumers {
				p.ranks[linear.Module] = rank
			}
		}
	}
	return p
}

// rankOf is the device that rounds a layer.
func (p placement) rankOf(linear model.Linear) int {
	if linear.Role == model.Routed {
		return tensor.HomeOf(linear.Expert, p.spec.Experts().Count, p.devices)
	}
	return p.ranks[linear.Module]
}

// runs reports whether a device takes tokens through a layer.
func (p placement) runs(rank int, linear model.Linear) bool {
	return linear.Role != model.Routed || p.rankOf(linear) == rank
}

// gathers reports whether a device sees any of an input.
func (p placement) gathers(rank int, mapping model.Mapping) bool {
	return mapping.Expert == model.AllTokens || p.runs(rank, mapping.Consumers[0])
}

// isShared reports whether several devices round the readers of an input, as they do those of a mixture's.
func (p placement) isShared(mapping model.Mapping) bool {
	isElsewhere := func(linear model.Linear) bool { return p.rankOf(linear) != p.rankOf(mapping.Consumers[0]) }
	return slices.ContainsFunc(mapping.Consumers, isElsewhere)
}

// statisticsBytes counts what a device gathers: each input's H and, with gradients, its weighted twin and each reader's G.
func (p placement) statisticsBytes(rank int, withGradients bool, mappings ...model.Mapping) (size int64) {
	for _, mapping := range mappings {
		if !p.gathers(rank, mapping) {
			continue
		}
		hessian := 4 * int64(widthOf(mapping)) * int64(widthOf(mapping))
		size += hessian
		if withGradients {
			size += hessian
			for _, linear := range mapping.Consumers {
				if p.runs(rank, linear) {
					size += round.FisherBytes(linear.Outputs)
				}
			}
		}
	}
	return size
}

// splitByBudget cuts mappings into parts whose statistics fit a budget on every device. Those that a device gathers
// stay in their order. It returns at least one part.
func (p placement) splitByBudget(mappings []model.Mapping, withGradients bool, budget int64) [][]model.Mapping {
	parts := [][]model.Mapping{nil}
	// Each device is filling one part, in which it has used some bytes.
	filling, used := make([]int, p.devices), make([]int64, p.devices)
	for _, mapping := range mappings {
		part, sizes := 0, make([]int64, p.devices)
		for rank := range sizes {
			switch sizes[rank] = p.statisticsBytes(rank, withGradients, mapping); {
			case sizes[rank] == 0:
			case used[rank] > 0 && used[rank]+sizes[rank] > budget:
				part = max(part, filling[rank]+1)
			default:
				part = max(part, filling[rank])
			}
		}
		for rank, size := range sizes {
			if size > 0 && filling[rank] < part {
				filling[rank], used[rank] = part, 0
			}
			used[rank] += size
		}
		if part == len(parts) {
			parts = append(parts, nil)
		}
		parts[part] = append(parts[part], mapping)
	}
	return parts
}
