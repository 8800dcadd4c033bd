// Package pass runs a model over batches of tokens one block at a time, and saves the hidden states between the
// blocks, so that an interrupted job resumes where it stopped.
//
// States that are missing or damaged are computed again, bit for bit. Attempts can therefore share the files.
package pass

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/spill"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

// Step turns F32 states [windows, tokens, hidden] into the next. It is usually a block's forward pass.
// batch is the first of the span that they belong to.
type Step func(batch int, input *tensor.Tensor) (*tensor.Tensor, error)

// Loader loads what a step needs onto a device, for as long as run takes. The model's devices all call it at once,
// as members of a group.
type Loader func(dev *tensor.Device, step int, run func(Step) error) error

// Span is a run of batches that a step takes in one call.
type Span struct{ First, Count int }

// Pass is a series of steps. The input of step 0 is the embedded tokens, and that of any other is a file per batch.
type Pass struct {
	Model *model.Stored
	// Batches groups windows of tokens, all of one length.
	Batches [][][]int32
	// Spans cover the batches, and are dealt to the model's devices in turn. By default each batch is one.
	Spans []Span
	Load  Loader

	Store storage.Store
	// Path names the file with one batch of a step's input, which is stored as DType.
	Path  func(step, batch int) string
	DType tensor.DType
	// OnComputed is called when Compute has saved a step's input. It may delete earlier ones.
	OnComputed func(step int) error
	// Patience is the least time to wait for an input that another worker is saving. Zero means that none is.
	Patience time.Duration

	saving errgroup.Group
	// buffer holds the batch that Bytes returned last.
	buffer []byte
}

// Options of Run. All may be left out.
type Options struct {
	// Save keeps the step's output, and OnFirstSaved is called once its first batch can be read.
	Save         bool
	OnFirstSaved func()
	Progress     stream.Progress
}

// Run takes every batch through one step. If the input turns out to be lost, it starts over and calls load again.
// The last files may still be on their way to the store when it returns; see Wait.
func (p *Pass) Run(ctx context.Context, step int, load Loader, options Options) error {
	return p.withInput(ctx, step, func() error {
		if err := p.Wait(); err != nil {
			return err
		}
		group := p.Model.Group()
		const maxUncommitted = 2 // a store may hold such files in memory
		p.saving.SetLimit(maxUncommitted * len(group))
		r := &run{Pass: p, Options: options, step: step}
		return group.Run(func(dev *tensor.Device) error {
			return load(dev, step, func(apply Step) error { return r.takeShare(ctx, dev, apply) })
		})
	})
}

// Wait returns when all that Run has saved is in the store.
func (p *Pass) Wait() error { return p.saving.Wait() }

// Compute saves a step's input, going on from the latest input that the store has.
func (p *Pass) Compute(ctx context.Context, step int) error {
	if step == 0 {
		return nil
	}
	err := p.Run(ctx, step-1, p.Load, Options{Save: true})
	saveErr := p.Wait()
	if err := cmp.Or(err, saveErr); err != nil {
		return err
	}
	return p.OnComputed(step)
}

// Inputs returns every batch of a step's input, and computes them first if need be.
func (p *Pass) Inputs(ctx context.Context, step int) ([]*tensor.Tensor, error) {
	inputs := make([]*tensor.Tensor, len(p.Batches))
	return inputs, p.withInput(ctx, step, func() (err error) {
		for batch := 0; batch < len(inputs) && err == nil; batch++ {
			var data []byte
			if step > 0 {
				data, err = p.Bytes(ctx, step, batch)
			}
			if err == nil {
				inputs[batch], err = p.input(p.Model.Device, Span{batch, 1}, data)
			}
		}
		return err
	})
}

// withInput calls work, which reads a step's input. If that is lost, it computes it and calls work again.
func (p *Pass) withInput(ctx context.Context, step int, work func() error) (err error) {
	if step > 0 && p.Patience == 0 {
		// Looking for the input first saves loading a block for nothing.
		_, err = p.Store.Stat(ctx, p.Path(step, len(p.Batches)-1))
	}
	if err == nil {
		err = work()
	} else if errors.Is(err, fs.ErrNotExist) {
		err = spill.ErrLost
	}
	if !errors.Is(err, spill.ErrLost) {
		return err
	}
	p.Patience = 0 // from here on, this attempt computes whatever is missing
	if err := p.Compute(ctx, step); err != nil {
		return err
	}
	return work()
}

func (p *Pass) windowsOf(span Span) [][]int32 {
	return slices.Concat(p.Batches[span.First:][:span.Count]...)
}

// sizeOf is the bytes of a span's states.
func (p *Pass) sizeOf(span Span) int {
	windows := p.windowsOf(span)
	return len(windows) * len(windows[0]) * p.Model.StateWidth() * p.DType.Size()
}

// input puts a span's states on a device. Without data, they are its embedded tokens.
func (p *Pass) input(dev *tensor.Device, span Span, data []byte) (*tensor.Tensor, error) {
	windows := p.windowsOf(span)
	if data == nil {
		return p.Model.On(dev).Embed(windows...)
	}
	borrowed := dev.Borrow(data, p.DType, len(windows), len(windows[0]), p.Model.StateWidth())
	defer borrowed.Free()
	if p.DType == tensor.F32 {
		return borrowed.Copy(), nil // a cast would go on sharing the buffer
	}
	return borrowed.Cast(tensor.F32), nil
}

// Bytes returns one batch of a step's input as DType. They are valid until the next call on the pass.
func (p *Pass) Bytes(ctx context.Context, step, batch int) ([]byte, error) {
	p.buffer = resized(p.buffer, p.sizeOf(Span{batch, 1}))
	data := p.buffer
	if step > 0 {
		return data, p.read(ctx, p.Path(step, batch), data, 0)
	}
	return data, p.Model.Device.Scope(func() error {
		embedded, err := p.Model.Embed(p.Batches[batch]...)
		if err == nil {
			embedded.Cast(p.DType).ReadInto(data)
		}
		return err
	})
}

func resized(buffer []byte, size int) []byte { return slices.Grow(buffer[:0], size)[:size] }

// read waits for a file that another worker has yet to save. That worker may be dead, and its retry may need this
// very worker, so the wait ends after the patience plus a few times pace, which is what a batch takes here.
func (p *Pass) read(ctx context.Context, path string, data []byte, pace time.Duration) error {
	const batchesToWait, shortestPause, longestPause = 4, 5 * time.Millisecond, time.Second
	start := time.Now()
	limit := p.Patience + batchesToWait*pace
	for {
		err := spill.Load(ctx, p.Store, path, data)
		waited := time.Since(start)
		if !errors.Is(err, fs.ErrNotExist) || p.Patience == 0 || waited > limit {
			return err
		}
		select {
		case <-time.After(min(shortestPause+waited/4, longestPause)):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// WithBlock loads one block of a model for as long as use takes.
func WithBlock(ctx context.Context, stored *model.Stored, layer int, use func(*model.Block) error) error {
	places := []model.Place{{Model: stored, Layer: layer}}
	return model.Stream(ctx, places, func(_ model.Place, block *model.Block) error { return use(block) })
}
