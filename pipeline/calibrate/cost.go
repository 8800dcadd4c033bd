package calibrate

import (
	"slices"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/spill"
	"github.com/requant-project/requant/pipeline/tune"
	"github.com/requant-project/requant/quant/round"
)

func widestInput(spec *model.Spec) (widest int) {
	for _, linear := range spec.Linears() {
		widest = max(widest, linear.Inputs)
	}
	return widest
}

// blockFlops is the arithmetic that takes one token through all the blocks.
func blockFlops(spec *model.Spec, length int) float64 {
	return spec.FlopsPerToken(length) - 2*float64(spec.Vocabulary)*float64(spec.Hidden)
}

// flops is roughly the arithmetic of calibration. Products in F32, at half the rate, count twice.
func flops(spec *model.Spec, tokens, length int) float64 {
	total := float64(tokens) * blockFlops(spec, length)
	for layer := range spec.Layers {
		for _, mapping := range spec.Mappings(layer) {
			width, outputs := float64(widthOf(mapping)), 0.0
			for _, linear := range mapping.Consumers {
				outputs += float64(linear.Outputs)
			}
			// The searches, the held-out products and the passes over a weight cost about this much per element.
			const perElement = 20_000
			total += perElement * outputs * width
			if tokens > 0 {
				total += width * width * (float64(expectedTokens(spec, mapping, tokens)) + 2*width/3 + 2*outputs)
			}
		}
	}
	return total
}

// statesSize is the disk space of the hidden states between two blocks.
func statesSize(spec *model.Spec, windows, length int) int64 {
	batches := (windows + batchWindows(length) - 1) / batchWindows(length)
	return spill.Size(int64(windows*length)*int64(spec.StateWidth()*stateType.Size()), batches)
}

// Memory is roughly the most bytes that a block's work holds, beside its output. That is a group of Hessians, and
// either the weights and a batch of activations or a second copy of the widest Hessian and some slabs of a weight.
func Memory(spec *model.Spec, windows, length int) (most int64) {
	batch := int64(min(windows, batchWindows(length)) * length)
	for layer := range spec.Layers {
		var weights, widest int64
		mappings := spec.Mappings(layer)
		for _, mapping := range mappings {
			widest = max(widest, int64(widthOf(mapping)))
			for _, linear := range mapping.Consumers {
				if linear.Role != model.Routed {
					weights += 2 * int64(linear.Outputs) * int64(linear.Inputs)
				}
			}
		}
		perToken := 4 * (5*widest + 8*int64(spec.StateWidth()))
		if spec.Experts() != nil {
			perToken += 8 * int64(spec.Experts().Rule.PerToken) * int64(spec.Hidden)
		}
		slabs := round.WorkingMemory(int(widest))
		most = max(most, slabs)
		for _, group := range splitByBudget(mappings, hessianBudget) {
			if windows > 0 {
				most = max(most, hessianBytes(group...)+max(weights+batch*perToken, 4*widest*widest+slabs))
			}
		}
	}
	return most
}

// tuningFlops is roughly what tuning adds: the output's own forward pass, and three passes' worth for
// each step, to which the work on each weight and the held-out checks add half as much again.
func tuningFlops(spec *model.Spec, tokens, length, steps int) float64 {
	return blockFlops(spec, length) * (float64(tokens) + 4.5*float64(steps)*float64(max(length, tune.BatchTokens)))
}

// tuningMemory is roughly the most bytes that training holds: its variables, a step's tape and the pool of windows.
func tuningMemory(spec *model.Spec, windows, length int) (most int64) {
	for layer := range spec.Layers {
		var trained []model.Linear
		for _, mapping := range spec.Mappings(layer) {
			trained = append(trained, slices.DeleteFunc(mapping.Consumers, isFrozen)...)
		}
		most = max(most, tune.Memory(trained))
	}
	hidden, pool := int64(spec.StateWidth()), int64(min(windows*length, max(length, tune.PoolTokens)))
	perToken := 4 * (8*int64(widestInput(spec)) + 24*hidden)
	return most + int64(max(length, tune.BatchTokens))*perToken + 2*pool*hidden*int64(stateType.Size())
}
