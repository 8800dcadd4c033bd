package calibrate

import (
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

// statisticsBudget bounds the second statistics that are gathered at once. A block with more, as
// one with many wide experts has, is run once for each share of them.
const statisticsBudget = 6 << 30

func widthOf(mapping model.Mapping) int { return mapping.Consumers[0].Inputs }

func statisticsSize(mappings ...model.Mapping) (size int64) {
	for _, mapping := range mappings {
		size += 4 * int64(widthOf(mapping)) * int64(widthOf(mapping))
	}
	return size
}

// passes cuts mappings into runs whose statistics fit a budget. There is at least one.
func passes(mappings []model.Mapping, budget int64) [][]model.Mapping {
	runs, size := [][]model.Mapping{nil}, int64(0)
	for _, mapping := range mappings {
		if size > 0 && size+statisticsSize(mapping) > budget {
			runs, size = append(runs, nil), 0
		}
		runs[len(runs)-1], size = append(runs[len(runs)-1], mapping), size+statisticsSize(mapping)
	}
	return runs
}

// expectedTokens is how many of the tokens reach an input, if routing is even.
func expectedTokens(config *model.Spec, mapping model.Mapping, tokens int) int {
	if mapping.Expert == model.AllTokens {
		return tokens
	}
	return tokens * config.Experts().Rule.PerToken / config.Experts().Count
}

// gather runs the source's block over all the calibration data and returns the statistics of some of its inputs,
// all nil if there is no data. The first pass leaves the block's output, for the next unit and for tuning.
func (b *block) gather(mappings []model.Mapping, isFirst bool) ([]*round.Statistics, error) {
	windows, statistics := b.Plan.Calibration.Windows, make([]*round.Statistics, len(mappings))
	if len(windows) == 0 {
		b.OnFirstBatch() // the next block needs nothing of this one
		return statistics, nil
	}
	options := forwardOptions{prepare: func(block *model.Block) {
		block.Observe(mappings, func(index int, input *tensor.Tensor) { statistics[index].Observe(input) })
	}}
	if isFirst {
		options.progress = b.phase(gatheringPhase)
		options.save = b.layer < b.model.Layers-1 || b.isTuned()
	}
	if !b.isTuned() {
		options.onFirstSaved = b.OnFirstBatch
	}
	return statistics, b.sourceStates.withInput(b.layer, func() error {
		for i, mapping := range mappings {
			statistics[i].Free()
			tokens := expectedTokens(b.model.Spec, mapping, len(windows)*len(windows[0]))
			statistics[i] = round.NewStatistics(b.dev, widthOf(mapping), tokens)
		}
		return b.sourceStates.forward(b.layer, options)
	})
}
