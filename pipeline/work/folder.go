// Package work lays out the folder in which a conversion builds its output:
//
//	claim.json                        who is writing the output
//	plan-DIGEST.json, begun-RUN
//	units-KEY/00007.ATTEMPT.safetensors, .parquet
//	units-KEY/00007.json              the finished attempt, for a later run to reuse
//	files-ATTEMPT/                    the output folder to be
//	publishing.json                   written once the output has passed
//	requant-report.json               the report of a job that the gate stopped
//
// An attempt writes only under names of its own, so one that stalls and wakes does no harm.
package work

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/storage"
)

const (
	begunPrefix = "begun-"
	planPrefix  = "plan-"
	unitsPrefix = "units-"
	filesPrefix = "files-"
)

// Folder is a work folder.
type Folder struct {
	Store storage.Store
	Path  string
}

func (f Folder) planPath(digest string) string {
	return storage.Join(f.Path, planPrefix+digest+".json")
}

// Files is the folder into which an attempt copies the config and the other files.
func (f Folder) Files(attempt string) string { return storage.Join(f.Path, filesPrefix+attempt) }

// Units is the folder of the units of the plans with a key.
func (f Folder) Units(key string) Units {
	return Units{Store: f.Store, Path: storage.Join(f.Path, unitsPrefix+key)}
}

// ReadPlan returns the plan that Begin saved.
func (f Folder) ReadPlan(ctx context.Context, digest string) (*plan.Plan, error) {
	data, err := storage.ReadFile(ctx, f.Store, f.planPath(digest))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, job.Refuse("this worker cannot see the job's work folder %s: it was deleted, or is not on storage that all workers share", f.Path)
	}
	if err != nil {
		return nil, err
	}
	if plan.Digest(data) != digest {
		return nil, job.Refuse("%s has been altered", f.planPath(digest))
	}
	return plan.Parse(data)
}

// WorthKeeping reports whether the folder holds a finished unit or a report.
func (f Folder) WorthKeeping(ctx context.Context) (bool, error) {
	entries, err := f.Store.List(ctx, f.Path)
	if err != nil {
		return false, err
	}
	for _, entry := range entries {
		if entry.Name == report.FileName {
			return true, nil
		}
		if !strings.HasPrefix(entry.Name, unitsPrefix) {
			continue
		}
		if files, err := f.Store.List(ctx, storage.Join(f.Path, entry.Name)); err != nil || len(files) > 0 {
			return true, err
		}
	}
	return false, nil
}

// Units is the folder of one plan's units.
type Units struct {
	Store storage.Store
	Path  string
}

// File is the path of one of an attempt's files.
func (u Units) File(index int, attempt, extension string) string {
	return storage.Join(u.Path, fmt.Sprintf("%05d.%s.%s", index, attempt, extension))
}

// Shard is the path of an attempt's weights.
func (u Units) Shard(index int, attempt string) string { return u.File(index, attempt, "safetensors") }

// Table is the path of an attempt's per-tensor figures.
func (u Units) Table(index int, attempt string) string { return u.File(index, attempt, "parquet") }

func (u Units) recordPath(index int) string {
	return storage.Join(u.Path, fmt.Sprintf("%05d.json", index))
}

// Record notes a finished unit for later runs.
func (u Units) Record(ctx context.Context, index int, unit job.Unit) error {
	data, err := json.Marshal(unit)
	if err != nil {
		return err
	}
	return storage.WriteFile(ctx, u.Store, u.recordPath(index), data)
}

// Recorded returns the unit that an earlier attempt finished. A damaged record counts as none.
func (u Units) Recorded(ctx context.Context, index int) (unit job.Unit, found bool, err error) {
	data, err := storage.ReadFile(ctx, u.Store, u.recordPath(index))
	if errors.Is(err, fs.ErrNotExist) {
		return unit, false, nil
	}
	return unit, err == nil && json.Unmarshal(data, &unit) == nil && job.IsToken(unit.Attempt), err
}
