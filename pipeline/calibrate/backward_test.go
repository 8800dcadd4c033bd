package calibrate

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/storage/storagetest"
)

func (r *rig) backpropagate(ctx context.Context, progress func(done, total int64)) error {
	for batch := range r.Plan.Calibration.BackwardBatches {
		if err := Backpropagate(ctx, r.Job, batch, Hooks{WithDevices: r.lend, Progress: progress}); err != nil {
			return err
		}
	}
	return nil
}

func TestGradientsBringATrainedModelCloser(t *testing.T) {
	source, windows, heldOut := trainedSample(t)
	for _, encoding := range []job.Encoding{{}, calibratedNF4} {
		r := newRig(t, source, encoding, windows).finish()
		encoding.Fast = true
		if kl, fast := r.kl(heldOut), newRig(t, source, encoding, windows).finish().kl(heldOut); !(kl < 0.85*fast) {
			t.Errorf("%q: the KL is %g, and %g with --fast", encoding.To, kl, fast)
		}
		requireAccepted(t, source, r.output())
	}
}

func TestAnInterruptedBackwardPassGivesTheSameBytes(t *testing.T) {
	const layers = 3
	source := smallLlama(t, layers).Open(t)
	windows := randomWindows(t, source, 1, 16, 32)
	want := newRig(t, source, job.Encoding{}, windows).finish().checksums()
	for stopAt := range 2 * layers {
		r, reports := newRig(t, source, job.Encoding{}, windows), 0
		ctx, cancel := context.WithCancel(t.Context())
		count := func(_, _ int64) {
			if reports++; reports == stopAt+1 {
				cancel()
			}
		}
		if err := r.backpropagate(ctx, count); err != nil && !errors.Is(err, context.Canceled) {
			t.Fatal(err)
		}
		cancel()
		if err := r.backpropagate(t.Context(), count); err != nil || reports != 2*layers {
			t.Fatalf("stopped after step %d, the pass takes %d steps in all, and gives %v", stopAt, reports, err)
		}
		if err := os.Truncate(r.StatesFile(r.task(0).Index-1+stopAt%layers, "gradient", 0), 100); err != nil {
			t.Fatal(err)
		}
		if got := r.finish().checksums(); !slices.Equal(got, want) || len(r.spills()) > 0 {
			t.Errorf("stopped after step %d: got %v, want %v, and no files like %v", stopAt, got, want, r.spills())
		}
	}
}

func TestGradientsThatAreNotFiniteFallBackOnFast(t *testing.T) {
	c := smallLlama(t, 2)
	c.Weights["lm_head.weight"].Scale(1e30)
	c.Weights["model.norm.weight"].Scale(1e30)
	source := c.Open(t)
	windows := randomWindows(t, source, 1, 16, 32)
	for _, steps := range []int{0, 4} {
		r := newRig(t, source, job.Encoding{Tune: steps}, windows).finish()
		want := newRig(t, source, job.Encoding{Tune: steps, Fast: true}, windows).finish().checksums()
		notes := strings.Join(r.report().Notes, " ")
		if !slices.Equal(r.checksums(), want) || !strings.Contains(notes, "not finite in 2 of 2 blocks") {
			t.Errorf("got %v, want %v; the notes are %q", r.checksums(), want, notes)
		}
	}
}

func TestThePlanCountsTheWorkFolder(t *testing.T) {
	source := smallLlama(t, 6).Open(t)
	windows := randomWindows(t, source, 1, 2*batchWindows(16), 16)
	r := newRig(t, source, job.Encoding{}, windows)
	planned := r.Plan.Calibration
	space := newDisk(specOf(t, source), len(windows), 16, r.Plan.Units[planned.FirstUnit:])
	space.fit(planned, 1<<30, 2, 1)
	var peak int64
	var measuring sync.Mutex
	r.Store = storagetest.Faulty{Store: r.Store, Do: func(_, _ string, operation func() error) error {
		measuring.Lock()
		defer measuring.Unlock()
		var size int64
		for _, path := range r.spills() {
			if info, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
				size += Must(info, err)(t).Size()
			}
		}
		peak = max(peak, size)
		return operation()
	}}
	if err := r.backpropagate(t.Context(), noProgress); err != nil {
		t.Fatal(err)
	}
	r.finish()
	planned.BackwardInFlight = 1
	if counted := space.most(planned) + space.blocks; peak > counted || peak < counted/2 {
		t.Errorf("the files take up to %d bytes, and the plan counts %d", peak, counted)
	}
}

func TestTheWorkFolderStaysWithinTheSourcesSize(t *testing.T) {
	for _, c := range []struct{ hidden, mlp, layers, vocabulary int64 }{
		{576, 1536, 30, 49152}, {2048, 8192, 16, 128256}, {8192, 28672, 80, 128256},
	} {
		spec := Must(model.ParseConfig(Config(t, Keys{
			"hidden_size": c.hidden, "num_hidden_layers": c.layers, "head_dim": 64,
		})))(t)
		quantized := c.layers * c.hidden * (3*c.mlp + 8*c.hidden/3)
		space, planned := newDisk(spec, 128, 512, []plan.Unit{{Bytes: quantized / 2}}), &plan.Calibration{}
		source := 2 * (quantized + c.vocabulary*c.hidden)
		space.fit(planned, source, wantedBackwardBatches(16), maxBlocksInFlight)
		if space.most(planned) > source || planned.BackwardBatches != 4 || c.hidden > 1000 && planned.MaxInFlight < 4 {
			t.Errorf("%+v: %+v takes %d bytes beside a source of %d", c, planned, space.most(planned), source)
		}
	}
}
