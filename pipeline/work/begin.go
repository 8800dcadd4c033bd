package work

import (
	"context"
	"errors"
	"io/fs"
	"strconv"
	"strings"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/storage"
)

// Begin clears away what earlier runs left that a plan cannot use, makes sure that there is
// room for the rest of it, and saves it. It returns the plan's digest. checkHeld fails if
// the run no longer has the folder.
func (f Folder) Begin(ctx context.Context, p *plan.Plan, owner job.Owner, checkHeld func() error) (string, error) {
	units, data := f.Units(p.Key()), p.Marshal()
	digest, marker := plan.Digest(data), storage.Join(f.Path, begunPrefix+plan.Digest([]byte(owner.Workflow+owner.Run)))
	stale, kept, err := f.survey(ctx, units, f.planPath(digest))
	if err != nil {
		return "", err
	}
	// These two checks come after the survey, so an attempt that stalls at any point
	// deletes only what was there before its run, or a later one, began to write.
	if err := checkHeld(); err != nil {
		return "", err
	}
	if _, err := f.Store.Stat(ctx, marker); errors.Is(err, fs.ErrNotExist) {
		for _, path := range stale {
			if err := f.Store.RemoveAll(ctx, path); err != nil {
				return "", err
			}
		}
	} else if err != nil {
		return "", err
	}
	room, err := f.Store.Room(ctx, f.Path)
	if err != nil {
		return "", err
	}
	if need := p.Overview.DiskBytes - kept; need > room {
		return "", job.Refuse("too little disk: the output needs %v more in %s, which has %v free", job.ByteSize(need), f.Path, job.ByteSize(room))
	}
	if err := storage.WriteFile(ctx, f.Store, marker, nil); err != nil {
		return "", err
	}
	if err := f.Store.MakeDir(ctx, units.Path); err != nil {
		return "", err
	}
	return digest, storage.WriteFile(ctx, f.Store, f.planPath(digest), data)
}

// survey returns the paths that are of no use to a plan, and the size of its finished units.
func (f Folder) survey(ctx context.Context, units Units, planPath string) (stale []string, kept int64, err error) {
	entries, err := f.Store.List(ctx, f.Path)
	if err != nil {
		return nil, 0, err
	}
	for _, entry := range entries {
		if path := storage.Join(f.Path, entry.Name); isPerRun(entry.Name) && path != units.Path && path != planPath {
			stale = append(stale, path)
		}
	}
	if entries, err = f.Store.List(ctx, units.Path); err != nil {
		return nil, 0, err
	}
	finished := map[string]bool{}
	for _, entry := range entries {
		number, isRecord := strings.CutSuffix(entry.Name, ".json")
		if index, notNumber := strconv.Atoi(number); isRecord && notNumber == nil {
			unit, found, err := units.Recorded(ctx, index)
			if err != nil {
				return nil, 0, err
			}
			finished[number+".json"], finished[number+"."+unit.Attempt] = true, found
		}
	}
	for _, entry := range entries {
		if parts := strings.SplitN(entry.Name, ".", 3); len(parts) > 1 && finished[parts[0]+"."+parts[1]] {
			kept += entry.Size
		} else {
			stale = append(stale, storage.Join(units.Path, entry.Name))
		}
	}
	return stale, kept, nil
}

func isPerRun(name string) bool {
	for _, prefix := range []string{begunPrefix, planPrefix, unitsPrefix, filesPrefix, "requant-report.", report.TableName} {
		if strings.HasPrefix(name, prefix) {
			return true
		}
	}
	return false
}
