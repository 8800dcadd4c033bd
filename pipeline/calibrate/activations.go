package calibrate

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/spill"
	"github.com/requant-project/requant/quant/awq"
	"github.com/requant-project/requant/tensor"
)

// batchWindows is how many windows run at once: enough that adding to the statistics is
// mostly arithmetic, and a fixed number, so that the sums are always taken in one order.
func batchWindows(length int) int {
	const batchTokens = 4096
	return max(1, batchTokens/length)
}

// expectedTokens is how many of the tokens reach an input, if routing is even.
func expectedTokens(config *model.Config, mapping model.Mapping, tokens int) int {
	if mapping.Expert == model.AllTokens {
		return tokens
	}
	return tokens * config.Experts.Rule.PerToken / config.Experts.Count
}

// gather runs the block over all the calibration data and returns the moments of some of its
// inputs, all nil if there is no data. The first pass leaves the block's output for the next unit.
func (b *block) gather(mappings []model.Mapping, isFirst bool) ([]*awq.Moments, error) {
	windows, moments := b.Plan.Calibration.Windows, make([]*awq.Moments, len(mappings))
	if len(windows) == 0 {
		return moments, nil
	}
	output := ""
	if isFirst && b.layer < b.model.Layers-1 {
		output = b.attempt.Path(spillExtension)
	}
	if b.layer > 0 && b.input == "" {
		b.input = b.Units.File(b.task.Index-1, cmp.Or(b.task.Previous, &job.Unit{}).Attempt, spillExtension)
	}
	for replayed := false; ; replayed = true {
		for i, mapping := range mappings {
			moments[i].Free()
			moments[i] = awq.NewMoments(b.dev, widthOf(mapping), expectedTokens(b.model.Config, mapping, len(windows)*len(windows[0])))
		}
		err := b.run(b.layer, b.input, output, func(block *model.Block) {
			block.Observe(mappings, func(index int, input *tensor.Tensor) { moments[index].Observe(input) })
		})
		if replayed || !isFirst || !errors.Is(err, spill.ErrLost) {
			return moments, err
		}
		if err := b.replay(); err != nil {
			return nil, err
		}
	}
}

// replayPath is one of the two files that a replay alternates between.
func (b *block) replayPath(layer int) string {
	return b.attempt.Path(fmt.Sprint(layer%2, ".", spillExtension))
}

// replay computes the block's input again, bit for bit, when the file of it is gone or damaged.
func (b *block) replay() error {
	for layer := range b.layer {
		if err := b.run(layer, b.input, b.replayPath(layer), func(*model.Block) {}); err != nil {
			return err
		}
		if err := cmp.Or(b.saving.Wait(), b.Store.RemoveAll(b.ctx, b.input)); err != nil {
			return err
		}
		b.input = b.replayPath(layer)
	}
	return nil
}

// run takes every window through one block. Block 0 looks its input up; an output of "" is dropped.
func (b *block) run(layer int, input, output string, prepare func(*model.Block)) (err error) {
	windows, done := b.Plan.Calibration.Windows, 0
	length := len(windows[0])
	r := &runner{Stored: b.model, layer: layer, buffer: make([]byte, min(len(windows), batchWindows(length))*length*b.model.Hidden*spillType.Size())}
	if layer > 0 {
		if r.from, err = spill.Open(b.ctx, b.Store, input); err != nil {
			return err
		}
		defer r.from.Close()
	}
	if output != "" {
		if r.to, err = spill.Create(b.ctx, b.Store, output, spillSize(b.model.Config, len(windows), length)); err != nil {
			return err
		}
	}
	err = model.Stream(b.ctx, []model.Place{{Model: b.model, Layer: layer}}, func(_ model.Place, block *model.Block) error {
		prepare(block)
		for batch := range slices.Chunk(windows, batchWindows(length)) {
			if err := cmp.Or(b.dev.Scope(func() error { return r.step(block, batch) }), b.ctx.Err()); err != nil {
				return err
			}
			if done += len(batch); layer == b.layer && b.rounded == 0 {
				b.progress.Part(0, 2)(int64(done), int64(len(windows)))
			}
		}
		return nil
	})
	switch {
	case r.to == nil:
	case err != nil:
		r.to.Close()
	default:
		b.saving.Go(r.to.Finish) // the file reaches the disk while the block is rounded
	}
	return err
}

// runner moves batches through a block. from and to may be nil.
type runner struct {
	*model.Stored
	layer  int
	from   *spill.Reader
	to     *spill.Writer
	buffer []byte
}

func (r *runner) step(block *model.Block, batch [][]int32) error {
	data := r.buffer[:len(batch)*len(batch[0])*r.Hidden*spillType.Size()]
	hidden, err := r.read(batch, data)
	if err != nil {
		return err
	}
	hidden = block.Forward(hidden).Cast(spillType)
	if !(hidden.Abs().Max().Item() <= math.MaxFloat32) {
		return job.Refuse("the source's hidden state after layer %d is not finite on the calibration data: the source is damaged", r.layer)
	}
	if r.to == nil {
		return nil
	}
	hidden.ReadInto(data)
	return r.to.Add(data)
}

func (r *runner) read(batch [][]int32, data []byte) (*tensor.Tensor, error) {
	if r.from == nil {
		return r.Embed(batch...)
	}
	if err := r.from.Next(data); err != nil {
		return nil, err
	}
	borrowed := r.Device.Borrow(data, spillType, len(batch), len(batch[0]), r.Hidden)
	defer borrowed.Free()
	return borrowed.Cast(tensor.F32), nil
}
