package search

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/job"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/calibrate"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/storage"
)

func prepareSample(t *testing.T, calibration string, roots *storage.Roots) (*plan.Plan, error) {
	request := job.Convert{
		Source: sample, Output: "unused", Checks: job.Checks{Samples: 3, SeqLen: 32},
		Encoding: job.Encoding{To: job.ToAWQ, TargetKL: new(0.1), Calibration: calibration, CalibrationSamples: 5},
	}
	if err := request.Normalize(); err != nil {
		t.Fatal(err)
	}
	source := OpenPath(t, sample)
	p := Must(plan.New(source, job.Location{}, request.Encoding))(t)
	preparation := calibrate.Preparation{Plan: p, Source: source, SeqLen: request.SeqLen}
	if err := preparation.Prepare(t.Context(), &job.Prepared{}); err != nil {
		t.Fatal(err)
	}
	preparation.Roots = roots
	eval := Must(validate.NewEvaluation(t.Context(), source, p.Spec, request.Checks))(t)
	return p, Prepare(t.Context(), preparation, eval, request.Samples, &job.Prepared{})
}

func TestSearchTextIsNeitherCalibratedOnNorValidatedOn(t *testing.T) {
	p := Must(prepareSample(t, "", nil))(t)
	used := slices.Concat(p.Calibration.Windows, sampleWindows(t, 3, 32))
	isUsed := func(window []int32) bool {
		return slices.ContainsFunc(used, func(other []int32) bool { return slices.Equal(window, other) })
	}
	if len(p.Search.Windows) != 3 || slices.ContainsFunc(p.Search.Windows, isUsed) {
		t.Errorf("the search reads %v", p.Search.Windows)
	}
}

func TestShortDataIsNotedAndRootsAreKept(t *testing.T) {
	path := filepath.Join(t.TempDir(), "short.txt")
	if err := os.WriteFile(path, []byte(strings.Repeat("The bridge was opened . ", 12)), 0o644); err != nil {
		t.Fatal(err)
	}
	if notes := strings.Join(Must(prepareSample(t, path, nil))(t).Overview.Notes, " "); !strings.Contains(notes,
		"only 0 of the 3 windows") {
		t.Errorf("the notes are %q", notes)
	}
	if _, err := prepareSample(t, path, Must(storage.NewRoots(t.TempDir()))(t)); !job.IsRefusal(err) {
		t.Errorf("text outside the roots gives %v", err)
	}
}
