package search

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/pass"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/validate/forward"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

// backwardCost is the work of the backward pass, and expectedCost that of a whole search, in forward passes.
const (
	backwardCost = 3
	expectedCost = 1 + backwardCost + 2 + maxProbes
)

// batchTokens is how many tokens go through a block at once. A mixture takes more, since each batch reads its experts.
func batchTokens(spec *model.Spec) int {
	if spec.Experts() != nil {
		return 4096
	}
	return 1024
}

// meter runs a source and its baseline on the search text.
type meter struct {
	*work.Job
	ctx      context.Context
	dev      *tensor.Device
	progress stream.Progress
	// folder holds what has been measured. Each file is named for its content, so attempts can share it.
	folder  string
	modules []plan.Module
	costs   costs

	baseline        *codec.Model
	source, rounded *model.Stored
	// units are the baseline's.
	units []job.Unit
	// sourcePass keeps the source's hidden states at every depth, until the backward pass has read them.
	sourcePass *pass.Pass
	// workDone counts forward passes through a block, or their equivalent, for progress.
	workDone int
}

// newMeter opens the baseline, which the caller closes.
func newMeter(
	ctx context.Context, j *work.Job, draft job.Draft, dev *tensor.Device, progress stream.Progress,
) (m *meter, err error) {
	m = &meter{Job: j, ctx: ctx, dev: dev, progress: progress, folder: j.Measures(j.Plan.Search)}
	// An attempt that wakes after its job has ended must not bring the work folder back.
	if err := j.CheckPresent(ctx); err != nil {
		return nil, err
	}
	if err := j.Store.MakeDir(ctx, m.folder); err != nil {
		return nil, err
	}
	if draft.Units, err = m.withFoldFactors(draft); err != nil {
		return nil, err
	}
	if m.baseline, err = j.OpenDraft(ctx, draft); err != nil {
		return nil, err
	}
	pair, err := model.OpenPair(dev, j.Source, m.baseline)
	if err != nil {
		m.baseline.Close()
		return nil, err
	}
	dev.SetPrecision(tensor.Fast)
	m.source, m.rounded, m.units = pair[0], pair[1], draft.Units
	m.modules = j.Plan.Modules(j.Source, m.source.Spec)
	m.sourcePass = m.newPass("source", func(_ *tensor.Device, layer int, run func(pass.Step) error) error {
		return m.forwardThrough(m.source, layer, nil, run)
	})
	m.sourcePass.OnComputed = func(int) error {
		m.advance(1)
		return nil
	}
	return m, nil
}

// newPass returns a pass over the search text that keeps only its latest states.
func (m *meter) newPass(name string, load pass.Loader) *pass.Pass {
	windows := m.Plan.Search.Windows
	p := &pass.Pass{
		Model: m.source, Load: load, Store: m.Store, DType: tensor.F32,
		Batches: slices.Collect(slices.Chunk(windows, max(1, batchTokens(m.source.Spec)/len(windows[0])))),
		Path: func(step, batch int) string {
			return storage.Join(m.folder, fmt.Sprintf("%s.%d.%d.state", name, step, batch))
		},
	}
	p.OnComputed = func(step int) error {
		m.advance(1)
		return m.removeInput(p, step-1)
	}
	return p
}

func (m *meter) removeInput(p *pass.Pass, step int) error {
	for batch := range p.Batches {
		if err := m.Store.RemoveAll(m.ctx, p.Path(step, batch)); err != nil {
			return err
		}
	}
	return nil
}

func (m *meter) advance(work int) {
	m.workDone += work
	m.progress(int64(m.workDone), int64(max(expectedCost*m.source.Layers, m.workDone+1)))
}

// forwardThrough is the pass.Loader of one block, with replacements for some of its linear layers.
func (m *meter) forwardThrough(
	stored *model.Stored, layer int, replacements map[string]*roundedLinear, run func(pass.Step) error,
) error {
	return pass.WithBlock(m.ctx, stored, layer, func(block *model.Block) error {
		block.WrapLinears(func(linear model.Linear, own model.Layer) model.Layer {
			if replacement := replacements[linear.Module]; replacement != nil {
				return replacement.inPlaceOf(own)
			}
			return own
		})
		return run(func(_ int, input *tensor.Tensor) (*tensor.Tensor, error) { return block.Forward(input), nil })
	})
}

// divergence measures the mean KL of the baseline after some upgrades. None of them has been rounded yet,
// so a layer in a variant gets the baseline's error, made as much smaller as the costs foretell.
func (m *meter) divergence(upgrades []plan.Upgrade) (float64, error) {
	var names []byte
	upgradesIn := map[int][]plan.Upgrade{}
	for _, upgrade := range upgrades {
		names = fmt.Appendln(names, upgrade.Name+upgrade.Variant)
		layer := upgrade.Linears[0].Layer
		upgradesIn[layer] = append(upgradesIn[layer], upgrade)
	}
	name := "point-" + plan.Digest(names)
	mixed := m.newPass(name, func(_ *tensor.Device, layer int, run func(pass.Step) error) error {
		if upgradesIn[layer] == nil {
			return m.forwardThrough(m.rounded, layer, nil, run)
		}
		rounded, err := m.roundedLinears(layer)
		if err != nil {
			return err
		}
		for _, upgrade := range upgradesIn[layer] {
			for _, linear := range upgrade.Linears {
				if cost := m.costs.of(upgrade); cost == 0 {
					delete(rounded, linear.Module)
				} else {
					rounded[linear.Module].errorShare = math.Sqrt(cost / max(cost, m.costs.ofBaseline(upgrade.Module)))
				}
			}
		}
		return m.forwardThrough(m.source, layer, rounded, run)
	})
	kl, err := cached(m, name, func() (float64, error) { return m.meanKL(mixed) })
	if err != nil {
		return 0, err
	}
	return kl, m.removeInput(mixed, m.source.Layers)
}

// meanKL ends a pass in the source's head, which no conversion rounds.
func (m *meter) meanKL(candidate *pass.Pass) (kl float64, err error) {
	var hidden [2][]*tensor.Tensor
	if hidden[forward.Candidate], err = candidate.Inputs(m.ctx, m.source.Layers); err != nil {
		return 0, err
	}
	if hidden[forward.Source], err = m.sourcePass.Inputs(m.ctx, m.source.Layers); err != nil {
		return 0, err
	}
	kl, err = forward.MeanKL(m.ctx, m.source, candidate.Batches, hidden)
	if errors.As(err, new(*forward.NonFiniteError)) {
		return 0, m.notFinite()
	}
	return kl, err
}

func (m *meter) notFinite() error {
	return job.Refuse("%s, or its quantized form, computes values that are not finite on the search text",
		m.Plan.Source.Name)
}

// cached returns a saved result, or computes and saves it.
func cached[T any](m *meter, name string, compute func() (T, error)) (result T, err error) {
	path := storage.Join(m.folder, name+".json")
	if found, err := work.ReadJSON(m.ctx, m.Store, path, &result); found || err != nil {
		return result, err
	}
	err = m.dev.Scope(func() error {
		result, err = compute()
		return err
	})
	if err != nil {
		return result, err
	}
	return result, work.WriteJSON(m.ctx, m.Store, path, result)
}
