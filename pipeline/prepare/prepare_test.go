package prepare

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/requant-project/requant/job"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/storage"
)

func prepareSample(t *testing.T, preparer Preparer, request job.Convert) (*plan.Plan, error) {
	request.Source, request.Output, request.SeqLen = "../../testdata/tiny-llama-fp8", "unused", 16
	if err := request.Normalize(); err != nil {
		t.Fatal(err)
	}
	planned, _, err := preparer.Conversion(t.Context(), OpenPath(t, request.Source), job.Location{}, request)
	return planned, err
}

func TestTextMayNotLinkOutOfTheRoots(t *testing.T) {
	allowed, outside := t.TempDir(), filepath.Join(t.TempDir(), "private.txt")
	if err := errors.Join(os.WriteFile(outside, []byte("Some words that fill a window."), 0o644),
		os.Symlink(outside, filepath.Join(allowed, "text.txt"))); err != nil {
		t.Fatal(err)
	}
	request := job.Convert{Encoding: job.Encoding{To: job.ToNF4}, Checks: job.Checks{Text: allowed}}
	Must(prepareSample(t, Preparer{}, request))(t)
	if _, err := prepareSample(t, Preparer{Roots: Must(storage.NewRoots(allowed))(t), Offline: true},
		request); !job.IsRefusal(err) {
		t.Errorf("got %v, want a refusal", err)
	}
}

func TestTargetLeavesTheBaselineAsItWas(t *testing.T) {
	for _, c := range []struct {
		encoding         job.Encoding
		samples, windows int
	}{
		{job.Encoding{To: job.ToNF4}, 0, job.DefaultSamples},
		{job.Encoding{To: job.ToAWQ, AWQStages: job.NoStages}, 3, 3},
		{job.Encoding{To: job.ToAWQ, CalibrationSamples: 3}, 3, job.DefaultSamples},
	} {
		plain := Must(prepareSample(t, Preparer{}, job.Convert{Encoding: c.encoding}))(t)
		c.encoding.TargetKL, c.encoding.CalibrationSamples = new(0.1), c.samples
		aimed := Must(prepareSample(t, Preparer{}, job.Convert{Encoding: c.encoding}))(t)
		if aimed.Key() != plain.Key() || len(aimed.Search.Windows) != c.windows {
			t.Errorf("%+v: %d search windows, want %d, and the key %s, want %s", c.encoding, len(aimed.Search.Windows),
				c.windows, aimed.Key(), plain.Key())
		}
	}
}
