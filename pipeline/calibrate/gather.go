package calibrate

import (
	"slices"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/fisher"
	"github.com/requant-project/requant/pipeline/pass"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

// statisticsBudget bounds the bytes of the sums that are gathered at once. A block that has more, as one with many
// wide experts does, is run several times.
const statisticsBudget = 8 << 30

func widthOf(mapping model.Mapping) int { return mapping.Consumers[0].Inputs }

// statisticsBytes counts each input's H and, with gradients, its weighted twin and each reader's G.
func statisticsBytes(withGradients bool, mappings ...model.Mapping) (size int64) {
	for _, mapping := range mappings {
		hessian := 4 * int64(widthOf(mapping)) * int64(widthOf(mapping))
		size += hessian
		if withGradients {
			size += hessian
			for _, linear := range mapping.Consumers {
				size += round.FisherBytes(linear.Outputs)
			}
		}
	}
	return size
}

// splitByBudget cuts mappings into groups whose statistics fit a budget. It returns at least one group.
func splitByBudget(mappings []model.Mapping, withGradients bool, budget int64) (groups [][]model.Mapping) {
	var group []model.Mapping
	for _, mapping := range mappings {
		if len(group) > 0 && statisticsBytes(withGradients, group...)+statisticsBytes(withGradients, mapping) > budget {
			groups = append(groups, group)
			group = nil
		}
		group = append(group, mapping)
	}
	return append(groups, group)
}

// expectedTokens is how many of the tokens reach a layer, if routing is even.
func expectedTokens(spec *model.Spec, isRouted bool, tokens int) int {
	if !isRouted {
		return tokens
	}
	return tokens * spec.Experts().Rule.PerToken / spec.Experts().Count
}

// gather runs the source's block over all the calibration data, and returns the statistics of some of its inputs.
// They are all nil if there is no data. The first run saves the block's output, for the next unit and for tuning.
func (b *block) gather(mappings []model.Mapping, isFirst bool) ([]*round.Statistics, error) {
	windows := b.Plan.Calibration.Windows
	statistics := make([]*round.Statistics, len(mappings))
	if len(windows) == 0 {
		b.OnFirstBatch() // the next block needs nothing of this one
		return statistics, nil
	}
	var options pass.Options
	if isFirst {
		options.Progress = b.progressOf(gatheringPhase)
		options.Save = b.layer < b.model.Layers-1 || b.isTuned()
	}
	if !b.isTuned() {
		options.OnFirstSaved = b.OnFirstBatch
	}
	load := func(layer int, run func(pass.Step) error) error {
		for i, mapping := range mappings {
			statistics[i].Free() // the pass starts over if it loses its input
			statistics[i] = b.newStatistics(mapping)
		}
		return b.withSourceBlock(layer, func(block *model.Block) error {
			return run(b.observe(block, mappings, statistics))
		})
	}
	if err := b.sourcePass.Run(b.ctx, b.layer, load, options); err != nil {
		return nil, err
	}
	if slices.ContainsFunc(statistics, func(s *round.Statistics) bool { return !s.HasFiniteGradients() }) {
		b.gradientsNotFinite = true
		for _, s := range statistics {
			s.DropGradients()
		}
	}
	return statistics, nil
}

func (b *block) hasGradients() bool { return b.Plan.Calibration.BackwardBatches > 0 }

// newStatistics returns the empty sums of an input, and gives each layer that reads it those of its gradients.
func (b *block) newStatistics(mapping model.Mapping) *round.Statistics {
	spec, windows := b.model.Spec, b.Plan.Calibration.Windows
	tokens := expectedTokens(spec, mapping.Expert != model.AllTokens, len(windows)*len(windows[0]))
	statistics := round.NewStatistics(b.dev, widthOf(mapping), tokens)
	for _, linear := range mapping.Consumers {
		if p := b.weightOf(linear); p != nil && b.hasGradients() {
			tokens := backwardTokens(b.Plan.Calibration.BackwardBatches, len(windows), len(windows[0]))
			tokens = expectedTokens(spec, linear.Role == model.Routed, tokens)
			p.weight.Fisher = round.NewFisher(statistics, linear.Outputs, tokens)
		}
	}
	return statistics
}

// observe returns the step that runs a batch through a block and adds it to the statistics. A batch that has
// gradients also goes back through the block.
func (b *block) observe(block *model.Block, mappings []model.Mapping, statistics []*round.Statistics) pass.Step {
	isGoingBack := false // experts then run a second time
	block.Observe(mappings, func(i int, input *tensor.Tensor) {
		if !isGoingBack {
			statistics[i].Observe(input.Detach())
		}
	})
	gathered := map[string]*round.Fisher{}
	for _, mapping := range mappings {
		for _, linear := range mapping.Consumers {
			if p := b.weightOf(linear); p != nil {
				gathered[linear.Module] = p.weight.Fisher
			}
		}
	}
	gatherGradients(block, gathered)
	return func(batch int, input *tensor.Tensor) (*tensor.Tensor, error) {
		if batch >= b.Plan.Calibration.BackwardBatches {
			return finiteState(block.Forward(input), "source", b.layer)
		}
		gradient, err := b.outputGradient(batch)
		if err != nil {
			return nil, err
		}
		output := block.Forward(input.Variable())
		isGoingBack = true
		output.BackwardWith(gradient)
		isGoingBack = false
		return finiteState(output.Detach(), "source", b.layer)
	}
}

// gatherGradients makes the layers that have sums add to them, whenever gradients go back through the block.
func gatherGradients(block *model.Block, byModule map[string]*round.Fisher) {
	block.WrapLinears(func(linear model.Linear, layer model.Layer) model.Layer {
		sums := byModule[linear.Module]
		if sums == nil {
			return layer
		}
		return fisher.Hooked(layer, func(input, gradient *tensor.Tensor) {
			sums.Observe(input.Reshape(-1, linear.Inputs), gradient.Reshape(-1, linear.Outputs))
		})
	})
}

// outputGradient returns the gradient at the block's output, for one of the first batches.
func (b *block) outputGradient(batch int) (*tensor.Tensor, error) {
	return newBackward(b.ctx, b.Job, b.model, batch, func(_, _ int64) {}).gradientAfter(b.layer)
}
