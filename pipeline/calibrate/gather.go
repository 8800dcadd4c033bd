package calibrate

import (
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/pass"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

// hessianBudget bounds the bytes of the Hessians that are gathered at once. A block that has more, as one with many
// wide experts does, is run several times.
const hessianBudget = 6 << 30

func widthOf(mapping model.Mapping) int { return mapping.Consumers[0].Inputs }

func hessianBytes(mappings ...model.Mapping) (size int64) {
	for _, mapping := range mappings {
		size += 4 * int64(widthOf(mapping)) * int64(widthOf(mapping))
	}
	return size
}

// splitByBudget cuts mappings into groups whose Hessians fit a budget. It returns at least one group.
func splitByBudget(mappings []model.Mapping, budget int64) (groups [][]model.Mapping) {
	var group []model.Mapping
	for _, mapping := range mappings {
		if len(group) > 0 && hessianBytes(group...)+hessianBytes(mapping) > budget {
			groups = append(groups, group)
			group = nil
		}
		group = append(group, mapping)
	}
	return append(groups, group)
}

// expectedTokens is how many of the tokens reach an input, if routing is even.
func expectedTokens(spec *model.Spec, mapping model.Mapping, tokens int) int {
	if mapping.Expert == model.AllTokens {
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
	withObservedBlock := func(layer int, use func(*model.Block) error) error {
		for i, mapping := range mappings {
			statistics[i].Free() // the pass starts over if it loses its input
			tokens := expectedTokens(b.model.Spec, mapping, len(windows)*len(windows[0]))
			statistics[i] = round.NewStatistics(b.dev, widthOf(mapping), tokens)
		}
		return b.withSourceBlock(layer, func(block *model.Block) error {
			block.Observe(mappings, func(i int, input *tensor.Tensor) { statistics[i].Observe(input) })
			return use(block)
		})
	}
	return statistics, b.sourcePass.Run(b.ctx, b.layer, forwardThrough("source", withObservedBlock), options)
}
