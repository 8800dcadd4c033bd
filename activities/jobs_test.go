package activities

import (
	"errors"
	"path/filepath"
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
)

func TestDataIsBadOnlyInTheSourceThatWasPlanned(t *testing.T) {
	location, model, err := source.Opener{Store: storage.Disk{}}.Fetch(t.Context(), "../testdata/tiny-llama-fp8", nil)
	if err != nil {
		t.Fatal(err)
	}
	defer model.Close()
	request := job.Encoding{To: job.ToBF16, MaxShardSize: job.DefaultMaxShardSize}
	planned, err := plan.New(model, location, request)
	if err != nil {
		t.Fatal(err)
	}
	j := &work.Job{Folder: work.Folder{Store: storage.Disk{}, Path: t.TempDir()}, Plan: planned}
	isBad := func(dir string) bool {
		found := job.RefuseData(filepath.Join(dir, "model.safetensors"), "holds NaN")
		return errors.As(privateHost.findCause(t.Context(), j, found), new(*job.DataError))
	}
	if !isBad(location.Path) {
		t.Error("a NaN in the source is not bad data")
	}
	if isBad(j.Path) {
		t.Error("a NaN in a shard that the job wrote counts against the source")
	}
	planned.Identity = "that of other files"
	if isBad(location.Path) {
		t.Error("a NaN in a source that has changed counts as bad data")
	}
}
