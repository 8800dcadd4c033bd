package publish

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/requant-project/requant/formats/checkpoint"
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
	if found != nil && (found.Version != intentVersion || found.Draft.Check() != nil || !job.IsToken(found.Key)) {
		return nil, job.Refuse("%s is damaged, or was written by a newer requant", path)
	}
	return found, err
}

// Publish makes a draft that has passed the output. It succeeds again if repeated.
func (d *Destination) Publish(ctx context.Context, draft job.Draft) error {
	if held, err := d.isHeldBy(ctx, draft.Owner); !held {
		return cmp.Or(err, job.Refuse("the job has lost its claim on %s: its work folder was deleted or taken over", d.Path))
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

// mustStay reports whether replacing the output folder is impossible, or would strand the user's shell in a deleted one.
func (d *Destination) mustStay() bool {
	here, _ := storage.Resolve(".")
	return storage.Within(d.Work.Path, d.Path) || here == d.Path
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

// complete is safe to repeat after any of its steps. The report moves first, and so tells how far it has got.
func (d *Destination) complete(ctx context.Context, begun *intent) error {
	files := d.Work.Files(begun.Files)
	waiting, err := d.holdsReport(ctx, files, begun)
	if err != nil {
		return err
	}
	if waiting {
		if err := d.gather(ctx, begun); err != nil {
			return err
		}
		if err := d.makeWay(ctx, begun); err != nil {
			return err
		}
	} else if ours, err := d.holdsReport(ctx, d.Path, begun); !ours {
		return cmp.Or(err, job.Refuse("files of %s were deleted while they were being published: delete %s and run the job again", d.Path, d.Work.Path))
	}
	if !begun.InPlace {
		return storage.SyncDir(filepath.Dir(d.Path))
	}
	entries, err := d.Work.Store.List(ctx, files)
	if err != nil {
		return err
	}
	slices.SortStableFunc(entries, byLoadOrder)
	return d.moveAll(ctx, entries, files, d.Path)
}

// gather gives the shards their final names beside the other files.
func (d *Destination) gather(ctx context.Context, begun *intent) error {
	store, files := d.Work.Store, d.Work.Files(begun.Files)
	for index, unit := range begun.Units {
		to := storage.Join(files, checkpoint.ShardName(index, len(begun.Units)))
		_, err := store.Stat(ctx, to)
		if errors.Is(err, fs.ErrNotExist) {
			err = store.Move(ctx, d.Work.Units(begun.Key).Shard(index, unit.Attempt), to)
		}
		if err != nil {
			return err
		}
	}
	entries, err := store.List(ctx, files)
	for _, entry := range entries {
		if err == nil && strings.HasSuffix(entry.Name, storage.TemporarySuffix) {
			err = store.RemoveAll(ctx, storage.Join(files, entry.Name))
		}
	}
	return err
}

// makeWay moves an old checkpoint into the work folder. Unless the output folder must
// stay, the new one takes its place in the same step.
func (d *Destination) makeWay(ctx context.Context, begun *intent) error {
	store, files, replaced := d.Work.Store, d.Work.Files(begun.Files), storage.Join(d.Work.Path, replacedName)
	if _, err := store.Stat(ctx, replaced); err != nil || !begun.InPlace {
		if err := d.Check(ctx, begun.Request.Overwrite); err != nil {
			return err
		}
	}
	if begun.InPlace {
		old, err := d.contents(ctx)
		if err != nil || len(old) == 0 {
			return err
		}
		if err := store.MakeDir(ctx, replaced); err != nil {
			return err
		}
		slices.SortStableFunc(old, func(a, b storage.Entry) int { return byLoadOrder(b, a) })
		return d.moveAll(ctx, old, d.Path, replaced)
	}
	if existing, err := os.Stat(d.Path); err == nil {
		// A folder that the user has made private stays so.
		if err := os.Chmod(files, existing.Mode()); err != nil {
			return err
		}
	}
	err := store.Move(ctx, files, d.Path)
	if !errors.Is(err, fs.ErrExist) || !begun.Request.Overwrite {
		return err
	}
	if unix.Renameat2(unix.AT_FDCWD, files, unix.AT_FDCWD, d.Path, unix.RENAME_EXCHANGE) == nil {
		return nil
	}
	// Network filesystems cannot exchange, so there the output is missing for a moment.
	if err := store.Move(ctx, d.Path, replaced); err != nil {
		return err
	}
	return store.Move(ctx, files, d.Path)
}

func (d *Destination) moveAll(ctx context.Context, entries []storage.Entry, from, to string) error {
	for _, entry := range entries {
		if err := d.Work.Store.Move(ctx, storage.Join(from, entry.Name), storage.Join(to, entry.Name)); err != nil {
			return err
		}
	}
	return nil
}

// byLoadOrder puts last the files that make a folder loadable.
func byLoadOrder(a, b storage.Entry) int {
	rank := map[string]int{report.FileName: -1, checkpoint.IndexName: 1, checkpoint.ConfigName: 2}
	return cmp.Compare(rank[a.Name], rank[b.Name])
}
