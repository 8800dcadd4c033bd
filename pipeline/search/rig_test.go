package search

import (
	"context"
	"maps"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/corpus"
	"github.com/requant-project/requant/formats/tokenizer"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/calibrate"
	"github.com/requant-project/requant/pipeline/convert"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/validate/forward"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

const sample = "../../testdata/tiny-llama-fp8"

func noProgress(_, _ int64) {}

func sampleWindows(t *testing.T, count, length int) [][]int32 {
	words := Must(tokenizer.Open(t.Context(), sample))(t)
	return Must(corpus.Windows(t.Context(), corpus.Request{Tokenizer: words, Count: count, Length: length}))(t)
}

// small is a model whose widths suit every format, and whose value projection can take its output's scales.
func small(t *testing.T, keys Keys) *codec.Model {
	all := Keys{"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "num_key_value_heads": 4,
		"vocab_size": 200}
	maps.Copy(all, keys)
	return New(t, all).Open(t)
}

func randomWindows(seed uint64, count, length int) (windows [][]int32) {
	for i := range uint64(count) {
		windows = append(windows, Tokens(1000*seed+i, length, 200))
	}
	return windows
}

// rig takes a job's steps as the workflow would.
type rig struct {
	*work.Job
	t     *testing.T
	dev   *tensor.Device
	draft job.Draft
}

// newRig makes a baseline. A target of 0 stands for one that any output meets.
func newRig(t *testing.T, source *codec.Model, encoding job.Encoding, target float64, windows [][]int32) *rig {
	t.Helper()
	if encoding.TargetKL = new(target); encoding.TargetSize > 0 {
		encoding.TargetKL = nil
	} else if target == 0 {
		encoding.TargetKL = new(100.0)
	}
	if err := encoding.Normalize(); err != nil {
		t.Fatal(err)
	}
	p := Must(plan.New(source, job.Location{Path: source.Checkpoint.Dir}, encoding))(t)
	if p.Calibration != nil {
		p.Calibration.Windows = randomWindows(9, 16, 32)
		if encoding.UsesGradients() {
			p.Calibration.BackwardBatches = 1
		}
	}
	p.AddSearch(windows, nil)
	return (&rig{t: t, dev: Device(t)}).in(t.TempDir()).begin(p)
}

// in returns a rig with an empty work folder.
func (r *rig) in(path string) *rig {
	return &rig{Job: &work.Job{Folder: work.Folder{Store: storage.Any{}, Path: path}}, t: r.t, dev: r.dev}
}

// begin starts a run of a plan in the rig's folder, and makes its units.
func (r *rig) begin(p *plan.Plan) *rig {
	r.t.Helper()
	return r.make(Must(r.Begin(r.t.Context(), p, job.Owner{Run: storage.UniqueName()}, func() error { return nil }))(r.t))
}

// make makes the units of a saved plan.
func (r *rig) make(digest string) *rig {
	t, ctx := r.t, r.t.Context()
	t.Helper()
	made := &rig{Job: Must(r.Open(ctx, Must(r.ReadPlan(ctx, digest))(t)))(t), t: t, dev: r.dev,
		draft: job.Draft{Plan: digest}}
	t.Cleanup(func() { made.Close() })
	made.draft.Files = Must(convert.Files(ctx, made.Job))(t)
	for index := range made.Plan.Units {
		task := job.UnitTask{Draft: made.draft, Index: index}
		var unit job.Unit
		if blocks := made.Plan.Calibration; blocks != nil && index >= blocks.FirstUnit {
			lend := func(use func(tensor.Group) error) error { return use(tensor.Group{r.dev}) }
			task.Previous = &made.draft.Units[index-1]
			unit = Must(calibrate.Block(ctx, made.Job, task,
				calibrate.Hooks{WithDevices: lend, Progress: noProgress, OnFirstBatch: func() {}}))(t)
		} else {
			unit = Must(convert.Shard(ctx, made.Job, task, noProgress))(t)
		}
		if unit.Fault != "" {
			t.Fatal(unit.Fault)
		}
		made.draft.Units = append(made.draft.Units, unit)
	}
	return made
}

// keeping really makes the output that has some modules dense, and takes nothing from the baseline.
func (r *rig) keeping(dense []plan.Module) *rig {
	r.t.Helper()
	return r.in(r.t.TempDir()).begin(Must(r.Plan.Revise(r.Source, asDense(dense...)))(r.t))
}

func asDense(modules ...plan.Module) (upgrades []plan.Upgrade) {
	for _, module := range modules {
		upgrades = append(upgrades, module.Dense())
	}
	return upgrades
}

func specOf(t *testing.T, source *codec.Model) *model.Spec {
	return Must(model.ParseConfig(source.Checkpoint.Config))(t)
}

func (r *rig) modules() []plan.Module { return r.Plan.Modules(r.Source, specOf(r.t, r.Source)) }

func (r *rig) meter() *meter {
	m := Must(newMeter(r.t.Context(), r.Job, r.draft, r.dev, noProgress))(r.t)
	r.t.Cleanup(func() { m.baseline.Close() })
	return m
}

func (r *rig) choose(ctx context.Context, missed *job.Miss, progress func(done, total int64)) (job.Choice, error) {
	return Choose(ctx, r.Job, job.SearchTask{Baseline: r.draft, Missed: missed}, r.dev, progress)
}

// kl is what the gate would find on the search text.
func (r *rig) kl() float64 {
	output := Must(r.OpenDraft(r.t.Context(), r.draft))(r.t)
	defer output.Close()
	return Must(forward.Compare(r.t.Context(), Must(model.OpenPair(r.dev, r.Source, output))(r.t), r.Plan.Search.Windows,
		nil))(r.t).KLMean
}

func (r *rig) checksums() (sums []string) {
	for _, unit := range r.draft.Units {
		sums = append(sums, unit.Checksum)
	}
	return sums
}
