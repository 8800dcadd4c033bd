package publish

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/storage"
)

const (
	intentVersion = 1
	intentName    = "publishing.json"
	replacedName  = "replaced"
)

// intent is written once an output has passed, before anything moves. Whoever finds
// it, a retry or a later run, can finish the publication from wherever it stopped.
type intent struct {
	Version int `json:"version"`
	job.Draft
	// Key names the folder of the units.
	Key string `json:"key"`
	// Report is the digest of the report. It names the run, so an output that holds it is ours.
	Report string `json:"report"`
	// InPlace moves files into the output folder, which must itself stay.
	InPlace bool `json:"in_place"`
}

func (d *Destination) intent(ctx context.Context) (*intent, error) {
	path := storage.Join(d.Work.Path, intentName)
	found, err := readJSON[intent](ctx, d.Work.Store, path)
	if found != nil && (found.Version != intentVersion || found.Check() != nil || !job.IsToken(found.Key)) {
		return nil, job.Refuse("%s is damaged, or was written by a newer requant", path)
	}
	return found, err
}

// Publish makes a draft that has passed the output. It succeeds again if repeated.
func (d *Destination) Publish(ctx context.Context, draft job.Draft) error {
	if err := d.checkHeld(ctx, draft.Owner); err != nil {
		return err
	}
	begun, err := d.intent(ctx)
	if err == nil && begun == nil {
		begun, err = d.begin(ctx, draft)
	}
	if err != nil {
		return err
	}
	return d.complete(ctx, begun)
}

func (d *Destination) begin(ctx context.Context, draft job.Draft) (*intent, error) {
	store := d.Work.Store
	p, err := d.Work.ReadPlan(ctx, draft.Plan)
	if err != nil {
		return nil, err
	}
	begun := &intent{Version: intentVersion, Draft: draft, Key: p.Key(), InPlace: d.mustStay()}
	units := d.Work.Units(begun.Key)
	for index, unit := range draft.Units {
		shard := units.Shard(index, unit.Attempt)
		if entry, err := store.Stat(ctx, shard); err != nil {
			return nil, err
		} else if entry.Stamp != unit.Stamp {
			return nil, job.Refuse("%s was changed after it had been read back: run the job again", shard)
		}
	}
	verdict, err := storage.ReadFile(ctx, store, storage.Join(d.Work.Files(draft.Files), report.FileName))
	if err != nil {
		return nil, err
	}
	begun.Report = plan.Digest(verdict)
	if err := d.Check(ctx, draft.Request.Overwrite); err != nil {
		return nil, err
	}
	return begun, writeJSON(ctx, store, storage.Join(d.Work.Path, intentName), begun)
}

// mustStay reports whether replacing the output folder is impossible, or would strand a shell in a deleted one.
func (d *Destination) mustStay() bool {
	if storage.IsURL(d.Path) || storage.Within(d.Work.Path, d.Path) {
		return true
	}
	processes, _ := filepath.Glob("/proc/[0-9]*/cwd") // the pattern is well formed
	return slices.ContainsFunc(processes, func(link string) bool {
		dir, _ := os.Readlink(link)
		return dir == d.Path
	})
}

// Recover finishes a publication that an earlier run left midway. It reports whether
// that was of the same request, whose work is then done.
func (d *Destination) Recover(ctx context.Context, request job.Convert) (finished bool, err error) {
	begun, err := d.intent(ctx)
	if begun == nil {
		return false, err
	}
	finished = reflect.DeepEqual(begun.Request, request)
	begun.Request.Overwrite = begun.Request.Overwrite || request.Overwrite
	if midway, err := d.isMidway(ctx); err != nil {
		return false, err
	} else if midway {
		if err := d.complete(ctx, begun); err != nil {
			return false, err
		}
	}
	if ours, err := d.holdsReport(ctx, d.Path, begun); err != nil || ours && finished {
		return ours, err
	}
	return false, errors.Join(d.Work.Store.RemoveAll(ctx, storage.Join(d.Work.Path, replacedName)),
		d.Work.Store.RemoveAll(ctx, storage.Join(d.Work.Path, intentName)))
}

// isMidway reports whether files have begun to move and some have yet to, so that the work folder must not be deleted.
func (d *Destination) isMidway(ctx context.Context) (bool, error) {
	begun, err := d.intent(ctx)
	if begun == nil {
		return false, err
	}
	files := d.Work.Files(begun.Files)
	if !begun.InPlace {
		return d.holdsReport(ctx, files, begun)
	}
	left, err := d.Work.Store.List(ctx, files)
	return len(left) > 0, err
}

func (d *Destination) holdsReport(ctx context.Context, dir string, begun *intent) (bool, error) {
	verdict, err := storage.ReadFile(ctx, d.Work.Store, storage.Join(dir, report.FileName))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return false, nil
	}
	return err == nil && plan.Digest(verdict) == begun.Report, err
}
