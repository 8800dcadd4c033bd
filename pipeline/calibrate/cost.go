package calibrate

import (
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/fisher"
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
				reached := expectedTokens(spec, mapping.Expert != model.AllTokens, tokens)
				total += width * width * (float64(reached) + 2*width/3 + 2*outputs)
			}
		}
	}
	return total
}

// backwardTokens is the tokens in the first batches of some windows.
func backwardTokens(batches, windows, length int) int {
	return min(windows, batches*batchWindows(length)) * length
}

// backwardFlops is roughly what gradients add: their own forward and backward pass, a second backward pass with its
// sums in each block, and another rounding.
func backwardFlops(spec *model.Spec, tokens, length int) float64 {
	if tokens == 0 {
		return 0
	}
	const passes = 1 + backwardCost + 2
	return float64(tokens)*(passes*blockFlops(spec, length)+4*float64(spec.Vocabulary)*float64(spec.Hidden)) +
		flops(spec, 0, length)
}

// backwardMemory is roughly the most bytes that a backward pass holds at the head.
func backwardMemory(spec *model.Spec, tokens int) int64 {
	logits := int64(min(fisher.LogitsAtOnce, tokens*spec.Vocabulary))
	return 2*int64(spec.Vocabulary)*int64(spec.Hidden) + 4*(8*logits+4*int64(tokens)*int64(spec.StateWidth()))
}

// activationBytes is roughly the most that a block's forward pass holds for each token.
func activationBytes(spec *model.Spec, widestInput int) int64 {
	floats := 5*widestInput + 8*spec.StateWidth()
	if spec.Experts() != nil {
		floats += 2 * spec.Experts().Rule.PerToken * spec.Hidden
	}
	return 4 * int64(floats)
}

// Memory is roughly the most bytes that a block's work holds on the CPU, beside its output.
func Memory(spec *model.Spec, windows, length int, withGradients bool) (most int64) {
	tokens := min(windows, batchWindows(length)) * length
	if withGradients {
		most = backwardMemory(spec, tokens)
	}
	for layer := range spec.Layers {
		most = max(most, placement{spec: spec, devices: 1}.memory(spec.Mappings(layer), tokens, 1, withGradients))
	}
	return most
}

// memory is roughly the most bytes that one block holds on any device. That is a part of the statistics, and either
// the weights and some batches of activations or a second copy of the widest Hessian and some slabs of a weight.
func (p placement) memory(mappings []model.Mapping, batchTokens, batches int, withGradients bool) int64 {
	var weights, widest int64
	var tallest int
	for _, mapping := range mappings {
		widest = max(widest, int64(widthOf(mapping)))
		for _, linear := range mapping.Consumers {
			tallest = max(tallest, linear.Outputs)
			if linear.Role != model.Routed {
				weights += 2 * int64(linear.Outputs) * int64(linear.Inputs)
			}
		}
	}
	if withGradients {
		batches = max(batches, 2) // for the tape
	}
	slabs := round.WorkingMemory(int(widest), tallest, withGradients)
	if batchTokens == 0 {
		return slabs
	}
	var statistics int64
	for _, part := range p.splitByBudget(mappings, withGradients, statisticsBudget) {
		for rank := range p.devices {
			statistics = max(statistics, p.statisticsBytes(rank, withGradients, part...))
		}
	}
	running := weights + int64(batches*batchTokens)*activationBytes(p.spec, int(widest))
	return statistics + max(running, factorBytes(int(widest), withGradients)+slabs)
}

// factorBytes is what factoring an input's Hessian holds beside it. Two-sided rounding has a factor of its own.
func factorBytes(width int, withGradients bool) int64 {
	size := 4 * int64(width) * int64(width)
	if withGradients {
		return 2 * size
	}
	return size
}

// tuningFlops is roughly what tuning adds: the output's own forward pass, and three passes' worth for
// each step, to which the work on each weight and the held-out checks add half as much again.
func tuningFlops(spec *model.Spec, tokens, length, steps int) float64 {
	return blockFlops(spec, length) * (float64(tokens) + 4.5*float64(steps)*float64(max(length, tune.BatchTokens)))
}

// tuningMemory is roughly the most bytes that training holds: its variables, a step's tape and the pool of windows.
func tuningMemory(spec *model.Spec, windows, length int) (most int64) {
	for layer := range spec.Layers {
		most = max(most, tune.Memory(trainedLinears(spec.Mappings(layer))))
	}
	hidden, pool := int64(spec.StateWidth()), int64(min(windows*length, max(length, tune.PoolTokens)))
	perToken := 4 * (8*int64(widestInput(spec)) + 24*hidden)
	return most + int64(max(length, tune.BatchTokens))*perToken + 2*pool*hidden*int64(stateType.Size())
}
