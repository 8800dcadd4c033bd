package calibrate

import (
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/modeltest/fixture"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/storagetest"
	"github.com/requant-project/requant/tensor"
)

func TestTheBytesDependOnThePlanAlone(t *testing.T) {
	source := smallLlama(t, 5).Open(t)
	const batches = 2
	windows := randomWindows(t, source, 1, batchWindows(16)+3, 16)
	want := newRig(t, source, job.Encoding{}, windows).finish().checksums()
	// Each mishap comes after three blocks.
	for name, mishap := range map[string]func(*testing.T, *rig){
		"more threads":        func(_ *testing.T, r *rig) { r.open = onThreads(3) },
		"a pass for each one": func(_ *testing.T, r *rig) { r.budget = 1 },
		"a rerun without activations": func(t *testing.T, r *rig) {
			for _, path := range r.spills() {
				os.Remove(path)
			}
			r.draft.Units = r.draft.Units[:r.Plan.Calibration.FirstUnit]
			if r.advance(); !r.draft.Units[len(r.draft.Units)-1].Reused {
				t.Error("the first block was made again")
			}
		},
		"a flipped bit in the last batch": func(t *testing.T, r *rig) {
			path := slices.Max(r.spills())
			data := Must(os.ReadFile(path))(t)
			data[len(data)-100] ^= 1
			if err := os.WriteFile(path, data, 0o644); err != nil {
				t.Fatal(err)
			}
		},
		"activations cut short": func(t *testing.T, r *rig) {
			if err := os.Truncate(slices.Max(r.spills()), 100); err != nil {
				t.Fatal(err)
			}
		},
		"a stalled twin wakes": func(t *testing.T, r *rig) {
			needed := slices.Max(r.spills())
			r.forget(1)
			if twin := Must(r.attempt(1))(t); twin.Reused || twin.Checksum != want[r.Plan.Calibration.FirstUnit+1] {
				t.Errorf("the twin made %+v", twin)
			}
			if !slices.Contains(r.spills(), needed) {
				t.Error("the twin deleted the next block's input")
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, source, job.Encoding{}, windows)
			for range 3 {
				r.advance()
			}
			mishap(t, r)
			for len(r.draft.Units) < len(r.Plan.Units) {
				if r.advance(); len(r.spills()) > 2*batches+5 {
					t.Errorf("more than two blocks' activations and five gradients are on disk: %v", r.spills())
				}
			}
			if got := r.checksums(); !slices.Equal(got, want) || len(r.spills()) > 0 {
				t.Errorf("got %v, want %v, and no files like %v", got, want, r.spills())
			}
		})
	}
}

// The first block stands still after its first batch, until the second has asked for the next one or has finished.
func TestABlockFollowsOneThatIsStillRunning(t *testing.T) {
	source := smallLlama(t, 2).Open(t)
	windows := randomWindows(t, source, 1, batchWindows(16)+3, 16)
	want := newRig(t, source, job.Encoding{}, windows).finish().checksums()
	for name, c := range map[string]struct {
		patience time.Duration
		isAlive  bool
	}{"a live block is waited for": {time.Hour, true}, "a dead block's output is computed again": {time.Nanosecond, false}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, source, job.Encoding{}, windows)
			first := r.block(r.task(0))
			second := r.block(job.UnitTask{Draft: r.draft, Index: first.task.Index + 1, Overlap: 1})
			started, resumed := make(chan struct{}), make(chan struct{})
			resume := sync.OnceFunc(func() { close(resumed) })
			first.OnFirstBatch, first.Progress = func() { close(started) }, func(_, _ int64) { <-resumed }
			first.WithDevices = func(use func(tensor.Group) error) error { return use(tensor.Group{Device(t)}) }
			secondJob, hasComputedInput := *r.Job, atomic.Bool{}
			secondJob.Store = storagetest.Faulty{Store: r.Store, Do: func(name, path string, operation func() error) error {
				err := operation()
				if strings.HasPrefix(path, r.StatesFile(first.task.Index, "source", 1)) {
					hasComputedInput.CompareAndSwap(false, name == "create")
					if c.isAlive {
						resume()
					}
				}
				return err
			}}
			second.Job, second.patience = &secondJob, c.patience

			var firstUnit job.Unit
			var running errgroup.Group
			running.Go(func() (err error) {
				firstUnit, err = first.reuseOrMake()
				return err
			})
			<-started
			unit, err := second.reuseOrMake()
			resume()
			if err := errors.Join(err, running.Wait()); err != nil {
				t.Fatal(err)
			}
			r.draft.Units = append(r.draft.Units, firstUnit, unit)
			if !slices.Equal(r.checksums(), want) || hasComputedInput.Load() == c.isAlive {
				t.Errorf("got %v, want %v; the second block computed its input: %t", r.checksums(), want, hasComputedInput.Load())
			}
		})
	}
}

func TestExpertsMayTakeSeveralPasses(t *testing.T) {
	source := openFixture(t, fixture.Spec{Family: "qwen3_moe"})
	windows := randomWindows(t, source, 1, 16, 32)
	whole, cut := newRig(t, source, job.Encoding{}, windows).finish(), newRig(t, source, job.Encoding{}, windows)
	cut.budget = 1
	if cut.finish(); !slices.Equal(cut.checksums(), whole.checksums()) || cut.peak >= whole.peak {
		t.Errorf("got %v in %d bytes, and in one pass %v in %d", cut.checksums(), cut.peak, whole.checksums(), whole.peak)
	}
}

func tunedRig(t *testing.T, source *codec.Model) *rig {
	return newRig(t, source, job.Encoding{Tune: 2}, randomWindows(t, source, 1, 4, 16))
}

// A twin that cannot tell whether its record was written deletes its shard, which the record may then name.
func TestTuningReadsTheAcceptedBlockAndNotItsTwin(t *testing.T) {
	source := smallLlama(t, 2).Open(t)
	r := tunedRig(t, source)
	r.advance()
	r.forget(0)
	twin := Must(r.attempt(0))(t)
	if err := os.Remove(r.Units.Shard(r.Plan.Calibration.FirstUnit, twin.Attempt)); err != nil {
		t.Fatal(err)
	}
	if got, want := r.finish().checksums(), tunedRig(t, source).finish().checksums(); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestATunedBlockSurvivesAnOutageAtEveryOperation(t *testing.T) {
	r := tunedRig(t, smallLlama(t, 4).Open(t))
	r.advance()
	r.advance()
	input := map[string][]byte{}
	for _, path := range r.spills() {
		input[path] = Must(os.ReadFile(path))(t)
	}
	want := Must(r.attempt(2))(t)
	var operations, failing atomic.Int64
	r.Store = storagetest.Faulty{Store: r.Store, Do: func(name, _ string, operation func() error) error {
		// A deletion that fails is made up for later, and the shards' many writes are all alike.
		if name != "remove" && name != "write" && operations.Add(1) == failing.Load() {
			return io.ErrClosedPipe
		}
		return operation()
	}}
	r.Units.Store = r.Store
	r.forget(2)
	for path, data := range input {
		if err := os.WriteFile(path, data, 0o644); err != nil {
			t.Fatal(err)
		}
	}
	for {
		operations.Store(0)
		failing.Add(1)
		unit, err := r.attempt(2)
		if err == nil {
			if unit.Checksum != want.Checksum || operations.Load() >= failing.Load() {
				t.Errorf("with operation %d of %d failing, the unit is %+v, not %+v", failing.Load(), operations.Load(), unit, want)
			}
			return
		}
		left := slices.DeleteFunc(r.spills(), func(path string) bool { return strings.HasSuffix(path, work.StatesExtension) })
		// The read-back quotes its error without wrapping it.
		if !strings.Contains(err.Error(), io.ErrClosedPipe.Error()) || job.IsRefusal(err) || len(left) > 0 {
			t.Fatalf("operation %d gave %v, and left %v", failing.Load(), err, left)
		}
		if _, finished, _ := (work.Units{Store: storage.Disk{}, Path: r.Units.Path}).Recorded(t.Context(),
			r.task(2).Index); finished {
			return // only the deletion of its input was left
		}
	}
}
