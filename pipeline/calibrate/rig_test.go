package calibrate

import (
	"cmp"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/modeltest/fixture"
	"github.com/requant-project/requant/pipeline/convert"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/pipeline/validate/forward"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

const sample = "../../testdata/tiny-llama-fp8"

func noProgress(_, _ int64) {}

func openFixture(t testing.TB, spec fixture.Spec) *codec.Model {
	t.Helper()
	folder := t.TempDir()
	if err := spec.Write(folder); err != nil {
		t.Fatal(err)
	}
	return OpenPath(t, folder)
}

// smallLlama is a model that a test may damage. Its widths take groups of 32.
func smallLlama(t testing.TB, layers int) Checkpoint {
	return New(t, Keys{"intermediate_size": 64, "num_hidden_layers": layers, "num_key_value_heads": 4, "vocab_size": 200})
}

func specOf(t testing.TB, source *codec.Model) *model.Spec {
	return Must(model.ParseConfig(source.Checkpoint.Config))(t)
}

func randomWindows(t testing.TB, source *codec.Model, seed uint64, count, length int) (windows [][]int32) {
	for i := range uint64(count) {
		windows = append(windows, Tokens(1000*seed+i, length, specOf(t, source).Vocabulary))
	}
	return windows
}

func newPlan(t testing.TB, source *codec.Model, encoding job.Encoding) *plan.Plan {
	t.Helper()
	encoding.To = cmp.Or(encoding.To, job.ToAWQ)
	if err := encoding.Normalize(); err != nil {
		t.Fatal(err)
	}
	return Must(plan.New(source, job.Location{Path: source.Checkpoint.Dir}, encoding))(t)
}

// layoutFor returns the GEMM layout if that is wanted and some loader takes the family's experts in it.
func layoutFor(family string, wantsGEMM bool) string {
	if wantsGEMM && family != "gpt_oss" {
		return job.LayoutGEMM
	}
	return job.LayoutCompressedTensors
}

// rig makes a plan's units as the workflow would.
type rig struct {
	*work.Job
	t      testing.TB
	draft  job.Draft
	budget int64
	// open returns the back end of one of the devices.
	devices int
	open    func(rank int) tensor.Backend
	// peak is the most device memory that a block has used.
	peak int
	// held is how long the last block had the devices.
	held time.Duration
}

func newRig(t testing.TB, source *codec.Model, encoding job.Encoding, windows [][]int32) *rig {
	t.Helper()
	p, folder := newPlan(t, source, encoding), work.Folder{Store: storage.Disk{}, Path: t.TempDir()}
	streamed := len(p.Units)
	if p.Calibration != nil {
		p.Calibration.Windows, streamed = windows, p.Calibration.FirstUnit
		if p.Encoding.UsesGradients() {
			p.Calibration.BackwardBatches = min(1, len(windows))
		}
	}
	r := &rig{t: t, budget: statisticsBudget, devices: 1, open: onThreads(1)}
	r.draft.Plan = Must(folder.Begin(t.Context(), p, job.Owner{}, func() error { return nil }))(t)
	r.Job = Must(folder.Open(t.Context(), p))(t)
	t.Cleanup(func() { r.Close() })
	r.draft.Files = Must(convert.Files(t.Context(), r.Job))(t)
	for index := range streamed {
		r.draft.Units = append(r.draft.Units,
			Must(convert.Shard(t.Context(), r.Job, job.UnitTask{Draft: r.draft, Index: index}, noProgress))(t))
	}
	return r
}

func onThreads(threads int) func(int) tensor.Backend {
	return func(int) tensor.Backend { return cpu.New(cpu.Options{Threads: threads, Level: simd.Best}) }
}

func (r *rig) lend(use func(tensor.Group) error) error {
	var group tensor.Group
	for rank := range r.devices {
		group = append(group, tensor.NewDevice(r.open(rank)))
		defer group[rank].Close()
	}
	start := time.Now()
	err := use(group)
	r.held = time.Since(start)
	for _, dev := range group {
		if r.peak = max(r.peak, dev.PeakBytes()); dev.LiveBuffers() != 0 {
			r.t.Errorf("%d device buffers leaked", dev.LiveBuffers())
		}
	}
	return err
}

func (r *rig) task(layer int) job.UnitTask {
	index := r.Plan.Calibration.FirstUnit + layer
	return job.UnitTask{Draft: r.draft, Index: index, Previous: &r.draft.Units[index-1]}
}

func (r *rig) block(task job.UnitTask) *block {
	hooks := Hooks{WithDevices: r.lend, Progress: noProgress, OnFirstBatch: func() {}}
	return &block{Job: r.Job, Hooks: hooks, ctx: r.t.Context(), task: task, budget: r.budget}
}

// attempt makes a block's unit without accepting it.
func (r *rig) attempt(layer int) (job.Unit, error) { return r.block(r.task(layer)).reuseOrMake() }

// advance makes the next block's unit.
func (r *rig) advance() {
	r.t.Helper()
	unit := Must(r.attempt(len(r.draft.Units) - r.Plan.Calibration.FirstUnit))(r.t)
	if unit.Fault != "" {
		r.t.Fatal(unit.Fault)
	}
	r.draft.Units = append(r.draft.Units, unit)
}

func (r *rig) finish() *rig {
	r.t.Helper()
	for len(r.draft.Units) < len(r.Plan.Units) {
		r.advance()
	}
	return r
}

func (r *rig) checksums() (sums []string) {
	for _, unit := range r.draft.Units {
		sums = append(sums, unit.Checksum)
	}
	return sums
}

func (r *rig) spills() []string {
	return Must(filepath.Glob(filepath.Join(r.Units.Path, "*."+work.StatesExtension+"*")))(r.t)
}

// forget deletes the record of a block's unit, so that the next attempt has to make it again.
func (r *rig) forget(layer int) {
	records := Must(filepath.Glob(filepath.Join(r.Units.Path, "*.json")))(r.t)
	if err := os.Remove(records[r.Plan.Calibration.FirstUnit+layer]); err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) output() *codec.Model {
	output := Must(r.OpenDraft(r.t.Context(), r.draft))(r.t)
	r.t.Cleanup(func() { output.Close() })
	return output
}

func (r *rig) kl(windows [][]int32) float64 {
	return Must(forward.Compare(r.t.Context(), Must(model.OpenPair(Device(r.t), r.Source, r.output()))(r.t), windows,
		noProgress))(r.t).KLMean
}

func (r *rig) report() *report.Report {
	r.t.Helper()
	skipped := job.Finding{Skipped: "not asked for"}
	data := Must(validate.JudgeDraft(r.t.Context(), r.Job,
		job.CheckTask{Draft: &r.draft, Forward: skipped, Gradient: skipped}))(r.t)
	verdict := Must(report.Parse(data))(r.t)
	if !verdict.Passed {
		r.t.Fatal(verdict.Failures)
	}
	return verdict
}
