package calibrate

import (
	"context"
	"errors"
	"slices"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/fisher"
	"github.com/requant-project/requant/pipeline/pass"
	"github.com/requant-project/requant/pipeline/spill"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// backwardCost is the work of going back through a block, which runs it again, in forward passes.
const backwardCost = 2

// backward takes one batch of the calibration tokens through the source and back. It saves the gradient at each
// block's output. The passes' own files are deleted as the gradients go by them.
type backward struct {
	*work.Job
	ctx   context.Context
	model *model.Stored
	batch int

	states, gradients *pass.Pass
}

func newBackward(ctx context.Context, j *work.Job, stored *model.Stored, batch int, progress stream.Progress) *backward {
	b := &backward{Job: j, ctx: ctx, model: stored, batch: batch}
	layers, batches := stored.Layers, batchesOf(j.Plan.Calibration.Windows)[batch:][:1]
	total := int64((1 + backwardCost) * layers)
	b.states = &pass.Pass{
		Model: stored, Batches: batches, Store: j.Store, DType: stateType,
		Path: func(layer, _ int) string { return b.file(layer, "forward") },
		Load: func(_ *tensor.Device, layer int, run func(pass.Step) error) error {
			return pass.WithBlock(ctx, stored, layer, func(block *model.Block) error {
				return run(func(_ int, x *tensor.Tensor) (*tensor.Tensor, error) { return block.Forward(x), nil })
			})
		},
		OnComputed: func(layer int) error {
			progress(int64(layer), total)
			return nil
		},
	}
	b.gradients = &pass.Pass{
		Model: stored, Batches: batches, Store: j.Store, DType: stateType,
		Path: func(step, _ int) string { return b.file(layers-step, "backward") },
		Load: b.goBack,
		OnComputed: func(step int) error {
			progress(int64(layers+backwardCost*step), total)
			return b.removePassFiles(layers - step + 1)
		},
	}
	return b
}

// goBack is the pass.Loader of the backward pass.
func (b *backward) goBack(dev *tensor.Device, step int, run func(pass.Step) error) error {
	load := fisher.Backward{Forward: b.states, Seed: uint64(b.batch)}.Loader(b.ctx)
	return load(dev, step, func(apply pass.Step) error {
		return run(func(batch int, input *tensor.Tensor) (*tensor.Tensor, error) {
			gradient, err := apply(batch, input)
			if err != nil {
				return nil, err
			}
			// Every block's gradient waits on disk at once. 4 bits change their second moments by only about 1%.
			path := b.file(b.model.Layers-1-step, "gradient")
			commit, err := spill.Save(b.ctx, b.Store, path, quant.Compact(gradient.Float32s()))
			if err != nil {
				return nil, err
			}
			return gradient, commit()
		})
	})
}

// removePassFiles deletes a block's input and the exact gradient at its output.
func (b *backward) removePassFiles(layer int) error {
	return errors.Join(
		b.Store.RemoveAll(b.ctx, b.file(layer, "forward")), b.Store.RemoveAll(b.ctx, b.file(layer, "backward")))
}

// file is named like the input of a block, and so is deleted with that.
func (b *backward) file(layer int, kind string) string {
	return b.StatesFile(b.Plan.Calibration.FirstUnit+layer-1, kind, b.batch)
}

// gradientAfter returns the gradient at a block's output, and computes it first if the store has lost it.
func (b *backward) gradientAfter(layer int) (*tensor.Tensor, error) {
	windows, path := b.states.Batches[0], b.file(layer, "gradient")
	elements := len(windows) * len(windows[0]) * b.model.StateWidth()
	data := make([]byte, quant.CompactBytes(elements))
	err := spill.Load(b.ctx, b.Store, path, data)
	if errors.Is(err, spill.ErrLost) {
		if err := b.gradients.Compute(b.ctx, fisher.StepOf(b.model.Spec, layer)); err != nil {
			return nil, err
		}
		err = errors.Join(b.removePassFiles(layer), spill.Load(b.ctx, b.Store, path, data))
	}
	if err != nil {
		return nil, err
	}
	values := quant.Expand(data, elements)
	return tensor.FromSlice(b.model.Device, values, len(windows), len(windows[0]), b.model.StateWidth()), nil
}

// Backpropagate saves one batch's gradients for the blocks that no earlier run has finished.
//
// With several devices, one call takes a batch on each, and the calls for those batches have nothing left to do.
// A block computes any gradient that it finds missing, so hosts need not agree on that.
func Backpropagate(ctx context.Context, j *work.Job, batch int, hooks Hooks) error {
	planned := j.Plan.Calibration
	if planned == nil || batch < 0 || batch >= planned.BackwardBatches {
		return job.Refuse("batch %d is not one that the plan backpropagates", batch)
	}
	for index := planned.FirstUnit; index < len(j.Plan.Units); index++ {
		if _, isFinished, err := j.Units.Recorded(ctx, index); err != nil {
			return err
		} else if !isFinished {
			return hooks.WithDevices(func(group tensor.Group) error {
				return backpropagateOn(ctx, group, j, batch, index-planned.FirstUnit, hooks.Progress)
			})
		}
	}
	return nil
}

func backpropagateOn(
	ctx context.Context, group tensor.Group, j *work.Job, first, layer int, progress stream.Progress,
) error {
	planned := j.Plan.Calibration
	if planned.BackwardInFlight < planned.BackwardBatches { // the disk has no room for more passes at once
		group = group[:1]
	}
	if first%len(group) != 0 {
		return nil
	}
	stored, err := openSource(group, j)
	if err != nil {
		return err
	}
	return group[:min(len(group), planned.BackwardBatches-first)].Run(func(dev *tensor.Device) error {
		progress := progress
		if dev.Rank() > 0 {
			progress = ignoreProgress
		}
		return dev.Scope(func() error {
			_, err := newBackward(ctx, j, stored.On(dev), first+dev.Rank(), progress).gradientAfter(layer)
			return err
		})
	})
}

func ignoreProgress(_, _ int64) {}

func openSource(group tensor.Group, j *work.Job) (*model.Stored, error) {
	for _, dev := range group {
		dev.SetPrecision(tensor.Fast)
	}
	stored, err := model.Open(group[0], j.Source)
	if err != nil {
		return nil, err
	}
	return stored.On(group...), nil
}

// spreadFirst moves count evenly spaced windows to the front, where the backward pass takes them from.
func spreadFirst(windows [][]int32, count int) [][]int32 {
	var first, rest [][]int32
	for i, window := range windows {
		if i*count%len(windows) < count {
			first = append(first, window)
		} else {
			rest = append(rest, window)
		}
	}
	return slices.Concat(first, rest)
}
