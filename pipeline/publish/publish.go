package publish

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/sidefiles"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/storage"
)

const (
	intentVersion = 2
	intentName    = "publishing.json"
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
	// Stem starts the names of the shards.
	Stem checkpoint.WeightNames `json:"stem,omitempty"`
	// InPlace moves files into an output folder that exists, or into a bucket.
	InPlace bool `json:"in_place"`
	// Optional lists the side files that give way to the user's own.
	Optional []string `json:"optional,omitempty"`
	// Replaces lists the old checkpoint's files, once they are about to be deleted.
	Replaces []ownFile `json:"replaces,omitempty"`
}

// shardNames lists the names that the draft's weights files get.
func (i *intent) shardNames() (names []string) {
	shards := i.ShardFiles()
	for index, shard := range shards {
		names = append(names, i.Stem.Shard(index, len(shards), filepath.Ext(shard.File)))
	}
	return names
}

func (d *Destination) intent(ctx context.Context) (*intent, error) {
	path := storage.Join(d.Work.Path, intentName)
	found, err := readJSON[intent](ctx, d.Work.Store, path)
	if found == nil {
		return nil, err
	}
	isSound := found.Check() == nil && job.IsToken(found.Key) && !strings.Contains(string(found.Stem), "/")
	if found.Version < 1 || found.Version > intentVersion || !isSound {
		return nil, job.Refuse("%s is damaged, or was written by a newer requant", path)
	}
	if found.Version < intentVersion {
		if err := d.migrate(ctx, found); err != nil {
			return nil, err
		}
	}
	return found, nil
}

func (d *Destination) saveIntent(ctx context.Context, record *intent) error {
	return writeJSON(ctx, d.Work.Store, storage.Join(d.Work.Path, intentName), record)
}

// Publish moves a draft that has passed validation into the output. It succeeds again if repeated.
func (d *Destination) Publish(ctx context.Context, draft job.Draft) error {
	if err := d.checkHeld(ctx, draft.Owner); err != nil {
		return err
	}
	record, err := d.intent(ctx)
	if err == nil && record == nil {
		record, err = d.begin(ctx, draft)
	}
	if err != nil {
		return err
	}
	return d.complete(ctx, record)
}

func (d *Destination) begin(ctx context.Context, draft job.Draft) (*intent, error) {
	store := d.Work.Store
	p, err := d.Work.ReadPlan(ctx, draft.Plan)
	if err != nil {
		return nil, err
	}
	if len(draft.ShardFiles()) != len(p.Shards()) {
		return nil, job.Refuse("the job's state does not have the shards that its plan lists: run the job again")
	}
	record := &intent{Version: intentVersion, Draft: draft, Key: p.Key(), Stem: p.Names}
	for _, file := range p.Files {
		if file.Optional || sidefiles.IsDocument(file.Path) { // a plan of version 1 marks none
			record.Optional = append(record.Optional, file.Path)
		}
	}
	if err := d.Work.Units(record.Key).CheckUntouched(ctx, draft.ShardFiles()); err != nil {
		return nil, err
	}
	verdict, err := storage.ReadFile(ctx, store, storage.Join(d.Work.Files(draft.Files), report.FileName))
	if err != nil {
		return nil, err
	}
	record.Report = plan.Digest(verdict)
	if err := d.Check(ctx, draft.Request.Overwrite); err != nil {
		return nil, err
	}
	_, missing := os.Lstat(d.Path)
	record.InPlace = storage.IsURL(d.Path) || missing == nil
	return record, d.saveIntent(ctx, record)
}

// Recover finishes a publication that an earlier run left midway. It reports whether
// that was of the same request, whose work is then done.
func (d *Destination) Recover(ctx context.Context, request job.Convert) (finished bool, err error) {
	record, err := d.intent(ctx)
	if record == nil {
		return false, err
	}
	finished = reflect.DeepEqual(record.Request, request)
	record.Request.Overwrite = record.Request.Overwrite || request.Overwrite
	if midway, err := d.isMidway(ctx); err != nil {
		return false, err
	} else if midway {
		if err := d.complete(ctx, record); err != nil {
			return false, err
		}
	}
	if ours, err := d.holdsReport(ctx, d.Path, record); err != nil || ours && finished {
		return ours, err
	}
	return false, d.Work.Store.Remove(ctx, storage.Join(d.Work.Path, intentName))
}

// isMidway reports whether files have begun to move and some have yet to, so that the work folder must not be deleted.
func (d *Destination) isMidway(ctx context.Context) (bool, error) {
	record, err := d.intent(ctx)
	if record == nil {
		return false, err
	}
	files := d.Work.Files(record.Files)
	if !record.InPlace {
		return d.holdsReport(ctx, files, record)
	}
	left, err := d.Work.Store.List(ctx, files)
	return len(left) > 0, err
}

func (d *Destination) holdsReport(ctx context.Context, dir string, record *intent) (bool, error) {
	verdict, err := storage.ReadIfPresent(ctx, d.Work.Store, storage.Join(dir, report.FileName))
	if errors.Is(err, unix.ENOTDIR) {
		return false, nil
	}
	return err == nil && plan.Digest(verdict) == record.Report, err
}
