package search

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/job"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/storagetest"
)

// aiming makes a baseline whose target is a share of its own KL.
func aiming(t *testing.T, keys Keys, encoding job.Encoding, share float64) *rig {
	r := newRig(t, small(t, keys), encoding, 0, randomWindows(1, 4, 32))
	p := *r.Plan
	p.Encoding.TargetKL = new(share * r.kl())
	p.Search = nil
	p.AddSearch(r.Plan.Search.Windows, nil)
	return r.begin(&p)
}

func glob(t *testing.T, parts ...string) []string {
	return Must(filepath.Glob(filepath.Join(parts...)))(t)
}

func TestRevisionIsWhatSkipWouldMake(t *testing.T) {
	t.Parallel()
	for name, encoding := range map[string]job.Encoding{
		"nf4":   {To: job.ToNF4, Skip: []string{"layers.2.mlp.down_proj"}},
		"awq":   {To: job.ToAWQ, Layout: job.LayoutGEMM, MaxShardSize: 30_000},
		"tuned": {To: job.ToNF4, Tune: 4},
	} {
		t.Run(name, func(t *testing.T) {
			r := aiming(t, Keys{"num_hidden_layers": 5}, encoding, 0.95)
			first := Must(r.choose(t.Context(), nil, noProgress))(t)
			missed := r.make(first.Digest)
			second := Must(r.choose(t.Context(), &job.Miss{Point: first.Point, KL: 1.05 * *r.Plan.Encoding.TargetKL},
				noProgress))(t)
			if first.Point == 0 || second.Point <= first.Point {
				t.Fatalf("chose point %d, and then %d", first.Point, second.Point)
			}
			if left := glob(t, missed.Units.Path); len(left) > 0 {
				t.Errorf("the output that missed is still in %v", left)
			}
			for _, revised := range []*rig{missed, r.make(second.Digest)} {
				found, skipping := revised.Plan.Search.Found, encoding
				skipping.Skip = slices.Concat(encoding.Skip, found.Dense)
				fresh := newRig(t, r.Source, skipping, 0, nil)
				if !slices.Equal(revised.checksums(), fresh.checksums()) || revised.Plan.Config != fresh.Plan.Config {
					t.Errorf("the revision differs from the job with --skip %v", found.Dense)
				}
				if found.Point().Bytes != fresh.Plan.Overview.OutputBytes {
					t.Errorf("the curve has %d bytes, and the output %d", found.Point().Bytes, fresh.Plan.Overview.OutputBytes)
				}
			}
			if name == "awq" && !slices.ContainsFunc(missed.draft.Units, func(unit job.Unit) bool { return unit.Reused }) {
				t.Error("every block was calibrated again")
			}
		})
	}
}

func TestMixedFormatsFillASizeAndBeatDenseLayers(t *testing.T) {
	t.Parallel()
	source, windows := OpenPath(t, sample), sampleWindows(t, 16, 64)
	kls := map[string]float64{}
	for _, layout := range []string{job.LayoutCompressedTensors, job.LayoutGEMM} {
		const size = 3_300_000
		r := newRig(t, source, job.Encoding{To: job.ToAWQ, Layout: layout, AWQStages: job.NoStages, TargetSize: size}, 0, windows)
		mixed := r.make(Must(r.choose(t.Context(), nil, noProgress))(t).Digest)
		var written int64
		for _, path := range glob(t, mixed.Units.Path, "*."+work.ShardExtension) {
			written += Must(os.Stat(path))(t).Size()
		}
		if point := mixed.Plan.Search.Found.Point(); written > size || written < 0.95*size ||
			point.Bytes != mixed.Plan.Overview.OutputBytes {
			t.Errorf("%s: the files have %d bytes, and the point is %+v", layout, written, point)
		}
		kls[layout] = mixed.kl()
	}
	if !(kls[job.LayoutCompressedTensors] < 0.85*kls[job.LayoutGEMM]) {
		t.Errorf("the KLs are %v, and only compressed-tensors can mix formats", kls)
	}
}

// Earlier releases saved no fold factors. Their baseline may reach the search directly, or through a rerun.
func TestBlocksWithoutFoldFactorsAreCalibratedAgain(t *testing.T) {
	t.Parallel()
	r := aiming(t, nil, job.Encoding{To: job.ToAWQ}, 0.9)
	want := Must(r.choose(t.Context(), nil, noProgress))(t)
	for _, isRerun := range []bool{false, true} {
		for _, path := range append(glob(t, r.Units.Path, "*."+work.FoldsExtension), r.Measures(r.Plan.Search)) {
			if err := os.RemoveAll(path); err != nil {
				t.Fatal(err)
			}
		}
		if isRerun {
			r = r.begin(r.Plan)
		}
		if got := Must(r.choose(t.Context(), nil, noProgress))(t); !cmp.Equal(got, want) {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}

func TestGenerousTargetKeepsTheBaseline(t *testing.T) {
	t.Parallel()
	r := aiming(t, nil, job.Encoding{To: job.ToAWQ}, 1.01)
	choice := Must(r.choose(t.Context(), nil, noProgress))(t)
	revised := Must(r.ReadPlan(t.Context(), choice.Digest))(t)
	if choice.Point != 0 || choice.OutOfReach || revised.Key() != r.Plan.Key() || revised.Config != r.Plan.Config {
		t.Errorf("got %+v, whose plan is not the baseline's", choice)
	}
}

func TestWorkFolderMayBeInABucket(t *testing.T) {
	t.Parallel()
	onDisk := aiming(t, nil, job.Encoding{To: job.ToAWQ, AWQStages: job.NoStages}, 0.95)
	inBucket := onDisk.in(storagetest.NewBucket().URL + "/work").begin(onDisk.Plan)
	want, got := Must(onDisk.choose(t.Context(), nil, noProgress))(t), Must(inBucket.choose(t.Context(), nil, noProgress))(t)
	if units := inBucket.make(got.Digest).draft.Units; !cmp.Equal(got, want) || !units[len(units)-1].Reused {
		t.Errorf("got %+v with the units %+v, want %+v and the last block reused", got, units, want)
	}
}

// stopAfter cancels a search once it has reported progress so many times.
func stopAfter(r *rig, reports int) (job.Choice, error) {
	ctx, cancel := context.WithCancel(r.t.Context())
	defer cancel()
	return r.choose(ctx, nil, func(_, _ int64) {
		if reports--; reports < 0 {
			cancel()
		}
	})
}

// countingStore counts the states that are saved, which is one for each block that a pass goes through.
type countingStore struct {
	storage.Disk
	states int
}

func (s *countingStore) Move(ctx context.Context, from, to string) error {
	if strings.HasSuffix(to, ".state") {
		s.states++
	}
	return s.Disk.Move(ctx, from, to)
}

func TestInterruptedSearchRepeatsNoBlockAndChoosesTheSame(t *testing.T) {
	t.Parallel()
	r, store := aiming(t, nil, job.Encoding{To: job.ToNF4}, 0.8), &countingStore{}
	r.Store = store
	want, blocks := Must(r.choose(t.Context(), nil, noProgress))(t), store.states
	forget := func() {
		if err := os.RemoveAll(r.Measures(r.Plan.Search)); err != nil {
			t.Fatal(err)
		}
		store.states = 0
	}
	interrupted := 0
	for reports := 0; ; reports += 2 {
		forget()
		if _, err := stopAfter(r, reports); err == nil {
			break
		} else if interrupted++; !errors.Is(err, context.Canceled) {
			t.Fatal(err)
		}
		if got := Must(r.choose(t.Context(), nil, noProgress))(t); !cmp.Equal(got, want) || store.states != blocks {
			t.Errorf("stopped after %d reports, the search takes %d blocks in place of %d, and gives %+v", reports,
				store.states, blocks, got)
		}
	}
	if left := glob(t, r.Measures(r.Plan.Search), "*.state"); interrupted < 8 || len(left) != 1 {
		t.Errorf("after %d interruptions, the states %v are left", interrupted, left)
	}

	for _, reports := range []int{8, 20} {
		forget()
		_, _ = stopAfter(r, reports)
		for _, path := range glob(t, r.Measures(r.Plan.Search), "*") {
			if err := os.Truncate(path, 20); err != nil {
				t.Fatal(err)
			}
		}
		if got := Must(r.choose(t.Context(), nil, noProgress))(t); !cmp.Equal(got, want) {
			t.Errorf("with its files cut short after %d reports, the search gives %+v, want %+v", reports, got, want)
		}
	}
}

func TestRerunGoesOnFromTheLastMissAndAnotherTargetStartsAfresh(t *testing.T) {
	t.Parallel()
	r := aiming(t, nil, job.Encoding{To: job.ToNF4}, 0.95)
	first := Must(r.choose(t.Context(), nil, noProgress))(t)
	miss := &job.Miss{Point: first.Point, KL: 1.1 * *r.Plan.Encoding.TargetKL}
	second := Must(r.choose(t.Context(), miss, noProgress))(t)
	revised := r.make(second.Digest)

	rerun := r.begin(r.Plan)
	for _, missed := range []*job.Miss{nil, miss} {
		if got := Must(rerun.choose(t.Context(), missed, noProgress))(t); !cmp.Equal(got, second) {
			t.Errorf("the rerun chooses %+v, want %+v", got, second)
		}
	}
	if again := rerun.make(second.Digest); !rerun.draft.Units[0].Reused || !again.draft.Units[0].Reused {
		t.Error("the rerun made a unit again")
	}

	other := *r.Plan
	other.Encoding.TargetKL, other.Search = new(1.001**r.Plan.Encoding.TargetKL), nil
	other.AddSearch(r.Plan.Search.Windows, nil)
	fresh, store := r.begin(&other), &countingStore{}
	fresh.Store = store
	if got := Must(fresh.choose(t.Context(), nil, noProgress))(t); got.Point != first.Point || store.states > 0 ||
		len(glob(t, revised.Units.Path)) > 0 {
		t.Errorf("another target gives point %d, want %d, after %d more blocks, and leaves %v", got.Point, first.Point,
			store.states, glob(t, revised.Units.Path))
	}
}

func TestOnlyBlocksThatAreAlikeAndWorthItAreShared(t *testing.T) {
	source := small(t, Keys{"num_hidden_layers": 12})
	for tune, want := range map[int][]int{0: {0, 1, 3, 4, 5, 10, 11}, 5: {0, 1}} {
		encoding := job.Encoding{To: job.ToAWQ, Tune: tune}
		if err := encoding.Normalize(); err != nil {
			t.Fatal(err)
		}
		baseline := Must(plan.New(source, job.Location{}, encoding))(t)
		baseline.AddSearch(nil, nil)
		modules := baseline.Modules(source, specOf(t, source))
		// Blocks 7 and 8 are alike too, but block 9 would spend longer on its input than they take.
		revised := Must(baseline.Revise(source, asDense(modules[4*2], modules[4*6+1], modules[4*9+3])))(t)
		var got []int
		for unit := range revised.SharedBlocks(baseline) {
			got = append(got, unit-revised.Calibration.FirstUnit)
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			t.Errorf("with %d steps of tuning, the blocks %v are shared, want %v", tune, got, want)
		}
	}
}
