package search

import (
	"context"
	"math"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/tensor"
)

const (
	// batchTokens go through a block at once. A mixture takes more, since each batch reads its experts again.
	batchTokens, mixtureBatchTokens = 1024, 4096
	// logitsAtOnce bounds a slice of one model's logits.
	logitsAtOnce = 1 << 24
	// backwardPasses is what the pass back costs, and expectedPasses the whole of a search, in forward passes.
	backwardPasses = 3
	expectedPasses = 1 + backwardPasses + 2 + maxProbes
)

// meter runs a source and its baseline on the search text. Its tensors belong to the caller's scope.
type meter struct {
	*work.Job
	ctx      context.Context
	dev      *tensor.Device
	progress stream.Progress
	// folder holds what has been measured.
	folder  string
	windows [][]int32
	modules []plan.Module

	baseline        *codec.Model
	source, rounded *model.Stored
	// blocksDone counts forward passes through a block, or their worth, for progress.
	blocksDone int
}

// newMeter opens the baseline, which the caller closes.
func newMeter(ctx context.Context, j *work.Job, draft job.Draft, dev *tensor.Device, progress stream.Progress) (*meter, error) {
	m := &meter{Job: j, ctx: ctx, dev: dev, progress: progress, folder: j.Measures(j.Plan.Search), windows: j.Plan.Search.Windows}
	// An attempt that wakes after its job has ended must not bring the work folder back.
	err := j.CheckPresent(ctx)
	if err == nil {
		err = j.Store.MakeDir(ctx, m.folder)
	}
	if err == nil {
		m.baseline, err = j.OpenDraft(ctx, draft)
	}
	if err != nil {
		return nil, err
	}
	pair, err := model.OpenPair(dev, j.Source, m.baseline)
	if err != nil {
		m.baseline.Close()
		return nil, err
	}
	dev.SetPrecision(tensor.Fast)
	m.source, m.rounded, m.modules = pair[0], pair[1], j.Plan.Modules(j.Source, pair[0].Spec)
	return m, nil
}

func (m *meter) tokens() int { return len(m.windows) * len(m.windows[0]) }

func (m *meter) advance(blocks int) {
	m.blocksDone += blocks
	m.progress(int64(m.blocksDone), int64(max(expectedPasses*m.source.Layers, m.blocksDone+1)))
}

// cutter returns the rows of a tensor that are being worked on.
type cutter func(*tensor.Tensor) *tensor.Tensor

// inPieces joins what compute makes of each run of size rows, out of count.
func (m *meter) inPieces(count, size int, compute func(cutter) *tensor.Tensor) (*tensor.Tensor, error) {
	var pieces []*tensor.Tensor
	for first := 0; first < count; first += size {
		err := m.dev.Scope(func() error {
			piece := compute(func(whole *tensor.Tensor) *tensor.Tensor { return whole.Narrow(0, first, min(size, count-first)) })
			pieces = append(pieces, piece.Keep())
			return m.ctx.Err()
		})
		if err != nil {
			return nil, err
		}
	}
	return tensor.Cat(0, pieces...), nil
}

// wrapper is the argument of model.Block.WrapLinears.
type wrapper = func(model.Linear, model.Layer) model.Layer

func asItIs(_ model.Linear, layer model.Layer) model.Layer { return layer }

// inBatches joins what compute makes of a block and each batch of windows.
func (m *meter) inBatches(place model.Place, wrap wrapper, compute func(*model.Block, cutter) *tensor.Tensor) (joined *tensor.Tensor, err error) {
	tokens := batchTokens
	if m.source.IsSparse(place.Layer) {
		tokens = mixtureBatchTokens
	}
	err = model.Stream(m.ctx, []model.Place{place}, func(_ model.Place, block *model.Block) error {
		block.WrapLinears(wrap)
		result, err := m.inPieces(len(m.windows), max(1, tokens/len(m.windows[0])), func(batch cutter) *tensor.Tensor { return compute(block, batch) })
		if err == nil {
			joined = result.Keep()
		}
		return err
	})
	return joined, err
}

func (m *meter) forward(place model.Place, wrap wrapper, hidden *tensor.Tensor) (*tensor.Tensor, error) {
	return m.inBatches(place, wrap, func(block *model.Block, batch cutter) *tensor.Tensor { return block.Forward(batch(hidden)) })
}

// inSlices joins what compute makes of the head and each slice of tokens, which it cuts from hidden states.
func (m *meter) inSlices(compute func(*model.Head, cutter) *tensor.Tensor) (joined *tensor.Tensor, err error) {
	err = m.source.WithHead(func(head *model.Head) error {
		result, err := m.inPieces(m.tokens(), m.sliceTokens(), func(slice cutter) *tensor.Tensor {
			return compute(head, func(hidden *tensor.Tensor) *tensor.Tensor { return slice(hidden.Reshape(m.tokens(), -1)) })
		})
		if err == nil {
			joined = result.Keep()
		}
		return err
	})
	return joined, err
}

func (m *meter) sliceTokens() int { return min(m.tokens(), max(1, logitsAtOnce/m.source.Vocabulary)) }

func (m *meter) embed() (*tensor.Tensor, error) { return m.source.Embed(m.windows...) }

// sourcePass keeps the source's own hidden state after each block.
func (m *meter) sourcePass() pass {
	return pass{name: "source", keepsAll: true, start: m.embed, step: func(layer int, hidden *tensor.Tensor) (*tensor.Tensor, error) {
		return m.forward(model.Place{Model: m.source, Layer: layer}, asItIs, hidden)
	}}
}

func (m *meter) requireFinite(values ...float64) error {
	for _, value := range values {
		if math.IsNaN(value) || math.IsInf(value, 0) {
			return job.Refuse("%s, or its 4-bit form, computes values that are not finite on the search text", m.Plan.Source.Name)
		}
	}
	return nil
}
