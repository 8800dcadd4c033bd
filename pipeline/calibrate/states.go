package calibrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/spill"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/tensor"
)

// batchWindows is how many windows run at once: enough that adding to the statistics is
// mostly arithmetic, and a fixed number, so that the sums are always taken in one order.
func batchWindows(length int) int {
	const batchTokens = 4096
	return max(1, batchTokens/length)
}

// trail is the hidden states of the calibration tokens on their way through one model, the source or the output.
type trail struct {
	*block
	// extension tells the trail's files apart, and owner says whose states they are.
	extension, owner string
	// withLayer lends one of the model's blocks.
	withLayer func(layer int, use func(*model.Block) error) error
	// path is the file of the states that enter layer, and "" for the first, whose input is looked up.
	layer int
	path  string
}

// startTrail takes over the file that the unit before has left.
func (b *block) startTrail(t trail) *trail {
	if t.block, t.layer = b, max(t.layer, 0); t.layer > 0 {
		t.path = b.Units.File(b.task.Index-1, cmp.Or(b.task.Previous, &job.Unit{}).Attempt, t.extension)
	}
	return &t
}

// withInput runs work, which reads the trail. If the file is gone or damaged, it computes that again, bit for bit, and starts over.
func (t *trail) withInput(work func() error) error {
	if err := work(); !errors.Is(err, spill.ErrLost) {
		return err
	}
	goal := t.layer
	for t.layer, t.path = 0, ""; t.layer < goal; t.layer++ {
		output := t.replayPath(t.layer)
		if err := cmp.Or(t.run(output, nil, nil), t.saving.Wait()); err != nil {
			return err
		}
		if t.path != "" {
			if err := t.Store.RemoveAll(t.ctx, t.path); err != nil {
				return err
			}
		}
		t.path = output
	}
	return work()
}

// replayPath is one of the two files that a replay alternates between.
func (t *trail) replayPath(layer int) string {
	return t.attempt.Path(fmt.Sprint(layer%2, ".", t.extension))
}

// advance moves the trail up to the unit's own block, if it is one short, and leaves the file for the next unit.
func (t *trail) advance() error {
	if t.layer == t.block.layer {
		return t.saving.Wait()
	}
	output := t.attempt.Path(t.extension)
	if err := cmp.Or(t.run(output, nil, nil), t.saving.Wait()); err != nil {
		return err
	}
	t.layer, t.path = t.layer+1, output
	return nil
}

// run takes every window through the trail's next block. An output of "" is dropped, and prepare and progress may be nil.
func (t *trail) run(output string, prepare func(*model.Block), progress stream.Progress) error {
	windows := t.Plan.Calibration.Windows
	from, err := t.openStates(t.path)
	if err != nil {
		return err
	}
	defer from.close()
	var to *spill.Writer
	if output != "" {
		if to, err = spill.Create(t.ctx, t.Store, output, spillSize(t.model.Spec, len(windows), len(windows[0]))); err != nil {
			return err
		}
	}
	err = t.withLayer(t.layer, func(block *model.Block) error {
		if prepare != nil {
			prepare(block)
		}
		done := 0
		for batch := range slices.Chunk(windows, batchWindows(len(windows[0]))) {
			if err := cmp.Or(t.dev.Scope(func() error { return t.step(block, batch, from, to) }), t.ctx.Err()); err != nil {
				return err
			}
			if done += len(batch); progress != nil {
				progress(int64(done), int64(len(windows)))
			}
		}
		return nil
	})
	switch {
	case to == nil:
	case err != nil:
		to.Close()
	default:
		t.saving.Go(to.Finish) // the file reaches the disk while the block is rounded
	}
	return err
}

func (t *trail) step(block *model.Block, batch [][]int32, from *states, to *spill.Writer) error {
	hidden, err := from.next(batch)
	if err != nil {
		return err
	}
	hidden = block.Forward(hidden).Cast(spillType)
	if !(hidden.Abs().Max().Item() <= math.MaxFloat32) {
		return job.Refuse("the %s's hidden state after layer %d is not finite on the calibration data: the source is damaged", t.owner, t.layer)
	}
	if to == nil {
		return nil
	}
	data := from.bufferFor(batch)
	hidden.ReadInto(data)
	return to.Add(data)
}

func withBlock(ctx context.Context, stored *model.Stored, layer int, use func(*model.Block) error) error {
	return model.Stream(ctx, []model.Place{{Model: stored, Layer: layer}}, func(_ model.Place, block *model.Block) error { return use(block) })
}

// states reads hidden states batch by batch: from a file or, without one, from the embedding.
type states struct {
	*model.Stored
	file   *spill.Reader
	buffer []byte
}

func (b *block) openStates(path string) (s *states, err error) {
	if s = (&states{Stored: b.model}); path != "" {
		s.file, err = spill.Open(b.ctx, b.Store, path)
	}
	return s, err
}

func (s *states) close() {
	if s.file != nil {
		s.file.Close()
	}
}

func (s *states) bufferFor(batch [][]int32) []byte {
	size := len(batch) * len(batch[0]) * s.Hidden * spillType.Size()
	s.buffer = slices.Grow(s.buffer[:0], size)[:size]
	return s.buffer
}

// next returns a batch as F32 [windows, tokens, hidden].
func (s *states) next(batch [][]int32) (*tensor.Tensor, error) {
	if s.file == nil {
		return s.Embed(batch...)
	}
	data, err := s.nextBytes(batch)
	if err != nil {
		return nil, err
	}
	borrowed := s.Device.Borrow(data, spillType, len(batch), len(batch[0]), s.Hidden)
	defer borrowed.Free()
	return borrowed.Cast(tensor.F32), nil
}

// nextBytes returns a batch as a file holds it, until the next call.
func (s *states) nextBytes(batch [][]int32) ([]byte, error) {
	data := s.bufferFor(batch)
	if s.file != nil {
		return data, s.file.Next(data)
	}
	return data, s.Device.Scope(func() error {
		embedded, err := s.Embed(batch...)
		if err == nil {
			embedded.Cast(spillType).ReadInto(data)
		}
		return err
	})
}
