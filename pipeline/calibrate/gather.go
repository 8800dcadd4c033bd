package calibrate

import (
	"slices"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/fisher"
	"github.com/requant-project/requant/pipeline/pass"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

func widthOf(mapping model.Mapping) int { return mapping.Consumers[0].Inputs }

// expectedTokens is how many of the tokens reach a layer, if routing is even.
func expectedTokens(spec *model.Spec, isRouted bool, tokens int) int {
	if !isRouted {
		return tokens
	}
	return tokens * spec.Experts().Rule.PerToken / spec.Experts().Count
}

// sums are what one device gathers.
type sums struct {
	// inputs has the statistics of each of some mappings, or nil where the device has none.
	inputs []*round.Statistics
	// gradients are by module.
	gradients map[string]*round.Fisher
}

// gather runs the source's block over all the calibration data, and returns each device's statistics of some of its
// inputs. Only a device that rounds a reader of an input has them, and none does if there is no data.
// The first run saves the block's output, for the next unit and for tuning.
func (b *block) gather(mappings []model.Mapping, isFirst bool) ([]sums, error) {
	byRank := make([]sums, len(b.group))
	for rank := range byRank {
		byRank[rank] = sums{make([]*round.Statistics, len(mappings)), map[string]*round.Fisher{}}
	}
	if len(b.Plan.Calibration.Windows) == 0 {
		b.OnFirstBatch() // the next block needs nothing of this one
		return byRank, nil
	}
	var options pass.Options
	if isFirst {
		options.Progress = b.progressOf(gatheringPhase)
		options.Save = b.layer < b.model.Layers-1 || b.isTuned()
	}
	if !b.isTuned() {
		options.OnFirstSaved = b.OnFirstBatch
	}
	load := func(dev *tensor.Device, layer int, run func(pass.Step) error) error {
		own := byRank[dev.Rank()]
		b.startSums(dev, mappings, own)
		return b.withSourceBlock(dev, layer, func(block *model.Block) error {
			return run(b.observe(block, mappings, own))
		})
	}
	if err := b.sourcePass.Run(b.ctx, b.layer, load, options); err != nil {
		return nil, err
	}
	return byRank, b.group.Run(func(dev *tensor.Device) error {
		b.reduce(dev, mappings, byRank[dev.Rank()])
		b.checkGradients(dev, byRank[dev.Rank()])
		return nil
	})
}

// reduce adds up what the devices have seen of each input and gradient, on those that round with it.
// An expert's are whole already, since its tokens came to it.
func (b *block) reduce(dev *tensor.Device, mappings []model.Mapping, own sums) {
	for i, mapping := range mappings {
		for _, linear := range mapping.Consumers {
			gradients := own.gradients[linear.Module]
			if gradients == nil {
				continue
			}
			root := b.placement.rankOf(linear)
			if linear.Role != model.Routed {
				gradients.Reduce(root)
			}
			if root == dev.Rank() {
				b.weightOf(linear).weight.Fisher = gradients
			}
		}
		if b.placement.isShared(mapping) {
			own.inputs[i].AllReduce()
		} else if mapping.Expert == model.AllTokens {
			own.inputs[i] = own.inputs[i].Reduce(b.placement.rankOf(mapping.Consumers[0]))
		}
	}
}

// checkGradients drops the gradients of all the devices, unless they are all finite.
func (b *block) checkGradients(dev *tensor.Device, own sums) {
	isFinite := !slices.ContainsFunc(own.inputs, func(s *round.Statistics) bool { return !s.HasFiniteGradients() })
	if !slices.Contains(tensor.AllGatherValue(dev, isFinite), false) {
		return
	}
	for _, s := range own.inputs {
		s.DropGradients()
	}
	if dev.Rank() == 0 {
		b.gradientsNotFinite = true
	}
}

func (b *block) hasGradients() bool { return b.Plan.Calibration.BackwardBatches > 0 }

// startSums gives a device empty sums in place of any that it has: a pass starts over if it loses its input.
func (b *block) startSums(dev *tensor.Device, mappings []model.Mapping, own sums) {
	for i, mapping := range mappings {
		if own.inputs[i].Free(); b.placement.gathers(dev.Rank(), mapping) {
			own.inputs[i] = b.newStatistics(dev, mapping, own.gradients)
		}
	}
}

// newStatistics returns the empty sums of an input. It adds to gradients those of each reader that runs on the device.
func (b *block) newStatistics(
	dev *tensor.Device, mapping model.Mapping, gradients map[string]*round.Fisher,
) *round.Statistics {
	spec, windows := b.model.Spec, b.Plan.Calibration.Windows
	tokens := expectedTokens(spec, mapping.Expert != model.AllTokens, len(windows)*len(windows[0]))
	statistics := round.NewStatistics(dev, widthOf(mapping), tokens)
	for _, linear := range mapping.Consumers {
		if b.hasGradients() && b.weightOf(linear) != nil && b.placement.runs(dev.Rank(), linear) {
			tokens := backwardTokens(b.Plan.Calibration.BackwardBatches, len(windows), len(windows[0]))
			tokens = expectedTokens(spec, linear.Role == model.Routed, tokens)
			gradients[linear.Module] = round.NewFisher(statistics, linear.Outputs, tokens)
		}
	}
	return statistics
}

// observe returns the step that runs some batches through a block and adds them to the sums. A batch that has
// gradients also goes back through the block.
func (b *block) observe(block *model.Block, mappings []model.Mapping, own sums) pass.Step {
	batches := 1
	block.Observe(mappings, func(i int, input *tensor.Tensor) {
		if mappings[i].Expert == model.AllTokens {
			// Each batch has its own share of the held-out tokens.
			for _, batch := range input.Detach().Chunk(0, batches) {
				own.inputs[i].Observe(batch)
			}
		} else if !input.NeedsGrad() { // else the expert is running a second time, on the way back
			own.inputs[i].Observe(input)
		}
	})
	gatherGradients(block, own.gradients)
	return func(batch int, input *tensor.Tensor) (*tensor.Tensor, error) {
		batches = batchCount(input.Dim(0), input.Dim(1))
		if batch >= b.Plan.Calibration.BackwardBatches {
			return finiteState(block.Forward(input), "source", b.layer)
		}
		gradient, err := b.outputGradient(input.Device(), batch)
		if err != nil {
			return nil, err
		}
		output := block.Forward(input.Variable())
		output.BackwardWith(gradient)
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
func (b *block) outputGradient(dev *tensor.Device, batch int) (*tensor.Tensor, error) {
	return newBackward(b.ctx, b.Job, b.model.On(dev), batch, ignoreProgress).gradientAfter(b.layer)
}
