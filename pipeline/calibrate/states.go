package calibrate

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"math"
	"slices"
	"time"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/spill"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/tune"
	"github.com/requant-project/requant/tensor"
)

// stateType is what the models themselves pass between blocks, and has F32's range.
const stateType = tune.StateType

// batchWindows is how many windows run at once: enough that adding to the statistics is
// mostly arithmetic, and a fixed number, so that the sums are always taken in one order.
func batchWindows(length int) int {
	const batchTokens = 4096
	return max(1, batchTokens/length)
}

// statesSize is the disk space of the hidden states between two blocks.
func statesSize(spec *model.Spec, windows, length int) int64 {
	batches := (windows + batchWindows(length) - 1) / batchWindows(length)
	return spill.Size(int64(windows*length)*int64(spec.Hidden*stateType.Size()), batches)
}

// hiddenStates takes the calibration tokens through one model. The states that enter
// a layer are a file for each batch, except at layer 0, where they are the embeddings.
type hiddenStates struct {
	*block
	// owner is "source" or "output".
	owner string
	// withLayer lends one of the model's blocks.
	withLayer func(layer int, use func(*model.Block) error) error
	// firstWriter is the unit that saves the states that leave layer 0.
	firstWriter int
}

// writerOf is the unit that saves the states that enter a layer.
func (h *hiddenStates) writerOf(layer int) int { return h.firstWriter + layer - 1 }

func (h *hiddenStates) path(layer, batch int) string {
	return h.StatesFile(h.writerOf(layer), h.owner, batch)
}

// withInput runs work, which reads the states that enter a layer.
// If they are gone or damaged, it computes them again, bit for bit, and starts over.
func (h *hiddenStates) withInput(layer int, work func() error) error {
	if err := work(); !errors.Is(err, spill.ErrLost) {
		return err
	}
	h.patience = 0 // from here on, this attempt computes whatever is missing
	if err := h.compute(layer); err != nil {
		return err
	}
	return work()
}

// compute saves the states that enter a layer, going on from the deepest ones that the work folder has.
func (h *hiddenStates) compute(layer int) error {
	if layer == 0 {
		return nil
	}
	err := h.withInput(layer-1, func() error { return h.forward(layer-1, forwardOptions{save: true}) })
	saveErr := h.saving.Wait()
	if err := cmp.Or(err, saveErr); err != nil {
		return err
	}
	return h.Units.RemoveStates(h.ctx, func(index int) bool {
		return index < h.writerOf(layer) && isSpent(h.task, index)
	})
}

// isSpent reports whether the unit that reads the states of another had finished when a task was scheduled.
func isSpent(task job.UnitTask, writer int) bool { return writer+1 < task.Index-task.Overlap }

// forwardOptions are all optional.
type forwardOptions struct {
	// save keeps the layer's output, and onFirstSaved is called once its first batch can be read.
	save         bool
	onFirstSaved func()
	// prepare is given the block before it runs.
	prepare  func(*model.Block)
	progress stream.Progress
}

// forward takes every window through one layer. Its last file may still be on its way to the disk when it returns.
func (h *hiddenStates) forward(layer int, options forwardOptions) error {
	input := h.reader(layer)
	// Finding the input lost now saves loading the block for nothing.
	if layer > 0 && h.patience == 0 {
		if _, err := h.Store.Stat(h.ctx, h.path(layer, len(h.batches)-1)); errors.Is(err, fs.ErrNotExist) {
			return spill.ErrLost
		} else if err != nil {
			return err
		}
	}
	return h.withLayer(layer, func(block *model.Block) error {
		if options.prepare != nil {
			options.prepare(block)
		}
		for batch := range h.batches {
			if err := h.dev.Scope(func() error { return h.forwardBatch(block, input, batch, options) }); err != nil {
				return err
			}
			if err := h.ctx.Err(); err != nil {
				return err
			}
			if options.progress != nil {
				options.progress(int64(batch+1), int64(len(h.batches)))
			}
		}
		return nil
	})
}

func (h *hiddenStates) forwardBatch(block *model.Block, input *statesReader, batch int, options forwardOptions) error {
	hidden, err := input.tensor(batch)
	if err != nil {
		return err
	}
	hidden = block.Forward(hidden).Cast(stateType)
	if !(hidden.Abs().Max().Item() <= math.MaxFloat32) {
		return job.Refuse("the %s's hidden state after layer %d is not finite on the calibration data: "+
			"the source is damaged", h.owner, input.layer)
	}
	if !options.save {
		return nil
	}
	data := input.bufferFor(batch)
	hidden.ReadInto(data)
	commit, err := spill.Save(h.ctx, h.Store, h.path(input.layer+1, batch), data)
	if err != nil {
		return err
	}
	// The file reaches the disk while the next batch runs.
	h.saving.Go(func() error {
		err := commit()
		if err == nil && batch == 0 && options.onFirstSaved != nil {
			options.onFirstSaved()
		}
		return err
	})
	return nil
}

func withBlock(ctx context.Context, stored *model.Stored, layer int, use func(*model.Block) error) error {
	places := []model.Place{{Model: stored, Layer: layer}}
	return model.Stream(ctx, places, func(_ model.Place, block *model.Block) error { return use(block) })
}

// statesReader reads the states that enter one layer, a batch at a time.
type statesReader struct {
	*hiddenStates
	layer  int
	buffer []byte
	// lastLoad is when the batch before was loaded.
	lastLoad time.Time
}

func (h *hiddenStates) reader(layer int) *statesReader {
	return &statesReader{hiddenStates: h, layer: layer, lastLoad: time.Now()}
}

func (r *statesReader) bufferFor(batch int) []byte {
	windows := r.batches[batch]
	size := len(windows) * len(windows[0]) * r.model.Hidden * stateType.Size()
	r.buffer = slices.Grow(r.buffer[:0], size)[:size]
	return r.buffer
}

// tensor returns a batch as F32 [windows, tokens, hidden].
func (r *statesReader) tensor(batch int) (*tensor.Tensor, error) {
	windows := r.batches[batch]
	if r.layer == 0 {
		return r.model.Embed(windows...)
	}
	data, err := r.bytes(batch)
	if err != nil {
		return nil, err
	}
	borrowed := r.dev.Borrow(data, stateType, len(windows), len(windows[0]), r.model.Hidden)
	defer borrowed.Free()
	return borrowed.Cast(tensor.F32), nil
}

// bytes returns a batch as its file holds it. They are valid until the next call.
func (r *statesReader) bytes(batch int) ([]byte, error) {
	data := r.bufferFor(batch)
	if r.layer > 0 {
		return data, r.load(batch, data)
	}
	return data, r.dev.Scope(func() error {
		embedded, err := r.model.Embed(r.batches[batch]...)
		if err == nil {
			embedded.Cast(stateType).ReadInto(data)
		}
		return err
	})
}

// load waits for a batch that the block before has yet to save. That block's worker may be dead, and its retry
// may need this very worker, so the wait ends after the patience and a few times what a batch takes here.
func (r *statesReader) load(batch int, data []byte) error {
	const batchesToWait, shortestPause, longestPause = 4, 5 * time.Millisecond, time.Second
	start := time.Now()
	limit := r.patience + batchesToWait*start.Sub(r.lastLoad)
	for {
		err := spill.Load(r.ctx, r.Store, r.path(r.layer, batch), data)
		r.lastLoad = time.Now()
		waited := r.lastLoad.Sub(start)
		if !errors.Is(err, fs.ErrNotExist) || r.patience == 0 || waited > limit {
			return err
		}
		select {
		case <-time.After(min(shortestPause+waited/4, longestPause)):
		case <-r.ctx.Done():
			return r.ctx.Err()
		}
	}
}
