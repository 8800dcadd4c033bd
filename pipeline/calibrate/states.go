package calibrate

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/pass"
	"github.com/requant-project/requant/pipeline/tune"
	"github.com/requant-project/requant/tensor"
)

// stateType is what the models themselves pass between blocks, and has F32's range.
const stateType = tune.StateType

// batchWindows is how many windows run at once. It is large enough that adding to a Hessian is mostly arithmetic,
// and the same on every machine, so that the sums are always taken in one order.
func batchWindows(length int) int {
	const batchTokens = 4096
	return max(1, batchTokens/length)
}

func batchCount(windows, length int) int {
	return (windows + batchWindows(length) - 1) / batchWindows(length)
}

func batchesOf(windows [][]int32) [][][]int32 {
	if len(windows) == 0 {
		return nil
	}
	return slices.Collect(slices.Chunk(windows, batchWindows(len(windows[0]))))
}

// batchesAtOnce has a GPU take several of a mixture's batches together, since each call costs launches for every expert.
func (b *block) batchesAtOnce() int {
	const mostAtOnce, shareOfMemory = 8, 8
	batches := batchesOf(b.Plan.Calibration.Windows)
	if b.model.Experts() == nil || len(batches) == 0 {
		return 1
	}
	atOnce := min(mostAtOnce, (len(batches)-b.Plan.Calibration.BackwardBatches+len(b.group)-1)/len(b.group))
	batchBytes := int64(len(batches[0])*len(batches[0][0])) * activationBytes(b.model.Spec, widestInput(b.model.Spec))
	for _, dev := range b.group {
		atOnce = min(atOnce, int(dev.Capacity()/shareOfMemory/batchBytes))
	}
	return max(atOnce, 1)
}

// spans groups the batches. Those with gradients go alone.
func (b *block) spans() (spans []pass.Span) {
	planned, atOnce := b.Plan.Calibration, b.batchesAtOnce()
	for first, batches := 0, len(batchesOf(planned.Windows)); first < batches; first += spans[len(spans)-1].Count {
		if first < planned.BackwardBatches {
			spans = append(spans, pass.Span{First: first, Count: 1})
		} else {
			spans = append(spans, pass.Span{First: first, Count: min(atOnce, batches-first)})
		}
	}
	return spans
}

// blockLoader loads one block of a model onto a device for as long as use takes.
type blockLoader func(dev *tensor.Device, layer int, use func(*model.Block) error) error

// newPass takes the calibration tokens through the "source" or the "output". Unit firstWriter saves what leaves
// block 0, and each later unit what leaves the next block.
func (b *block) newPass(owner string, withBlock blockLoader, firstWriter int) *pass.Pass {
	return &pass.Pass{
		Model: b.model, Batches: batchesOf(b.Plan.Calibration.Windows), Load: forwardThrough(owner, withBlock),
		Spans: b.spans(), Store: b.Store, DType: stateType,
		Path: func(layer, batch int) string { return b.StatesFile(firstWriter+layer-1, owner, batch) },
		OnComputed: func(layer int) error {
			isStale := func(writer int) bool { return writer < firstWriter+layer-1 && b.isConsumed(writer) }
			return b.Units.RemoveStates(b.ctx, isStale)
		},
	}
}

// isConsumed reports whether the unit that reads writer's hidden states had finished when this one was scheduled.
func (b *block) isConsumed(writer int) bool { return writer+1 < b.task.Index-b.task.Overlap }

// forwardThrough runs a model's blocks.
func forwardThrough(owner string, withBlock blockLoader) pass.Loader {
	return func(dev *tensor.Device, layer int, run func(pass.Step) error) error {
		return withBlock(dev, layer, func(block *model.Block) error {
			return run(func(_ int, input *tensor.Tensor) (*tensor.Tensor, error) {
				return finiteState(block.Forward(input), owner, layer)
			})
		})
	}
}

// finiteState returns a block's output as it is saved, and refuses one that is not finite.
func finiteState(output *tensor.Tensor, owner string, layer int) (*tensor.Tensor, error) {
	if output = output.Cast(stateType); !(output.Abs().Max().Item() <= math.MaxFloat32) {
		return nil, job.Refuse("the %s's hidden state after layer %d is not finite "+
			"on the calibration data: the source is damaged", owner, layer)
	}
	return output, nil
}

func (b *block) withSourceBlock(dev *tensor.Device, layer int, use func(*model.Block) error) error {
	return pass.WithBlock(b.ctx, b.model.On(dev), layer, use)
}

// withFinishedBlock loads an earlier block as its unit stores it.
func (b *block) withFinishedBlock(dev *tensor.Device, layer int, use func(*model.Block) error) error {
	index := b.Plan.Calibration.FirstUnit + layer
	// Prefer the attempt that the workflow accepted, since a stalled attempt may have replaced the record.
	unit := b.task.Previous
	if unit == nil || index != b.task.Index-1 {
		recorded, found, err := b.Units.Recorded(b.ctx, index)
		if !found {
			return cmp.Or(err, fmt.Errorf("block %d is no longer in the work folder", layer))
		}
		unit = &recorded
	}
	return b.withBlockIn(dev, b.Units.Shard(index, unit.Attempt), layer, use)
}

// withBlockIn loads a block whose weights are those of a shard file, and the source's where that has none.
func (b *block) withBlockIn(dev *tensor.Device, path string, layer int, use func(*model.Block) error) error {
	shard, err := b.OpenShards(b.ctx, b.task.Files, path)
	if err != nil {
		return err
	}
	defer shard.Close()
	return pass.WithBlock(b.ctx, b.model.Overlay(shard).On(dev), layer, use)
}
