package work

import (
	"context"
	"errors"
	"io/fs"
	"strconv"
	"strings"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/storage"
)

// Begin clears away what earlier runs left that a plan cannot use, makes sure that there is
// room for the rest of it, and saves it. It returns the plan's digest. checkHeld fails if
// the run no longer has the folder.
func (f Folder) Begin(ctx context.Context, p *plan.Plan, owner job.Owner, checkHeld func() error) (string, error) {
	marker := storage.Join(f.Path, begunPrefix+plan.Digest([]byte(owner.Workflow+owner.Run)))
	stale, kept, err := f.survey(ctx, p)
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
		return "", job.Refuse("too little disk: the output needs %v more in %s, which has %v free",
			job.ByteSize(need), f.Path, job.ByteSize(room))
	}
	if err := storage.WriteFile(ctx, f.Store, marker, nil); err != nil {
		return "", err
	}
	return f.SavePlan(ctx, p)
}

// survey returns the paths that are of no use to a plan or its revisions, and the size of their finished units.
func (f Folder) survey(ctx context.Context, p *plan.Plan) (stale []string, kept int64, err error) {
	entries, err := f.Store.List(ctx, f.Path)
	if err != nil {
		return nil, 0, err
	}
	unitsPath, planPath := f.Units(p.Key()).Path, f.planPath(plan.Digest(p.Marshal()))
	for _, entry := range entries {
		switch path := storage.Join(f.Path, entry.Name); {
		case path == unitsPath, p.Search != nil && strings.HasPrefix(entry.Name, unitsPrefix+p.Search.ChoicesKey):
			unfinished, size, err := Units{Store: f.Store, Path: path}.survey(ctx)
			if err != nil {
				return nil, 0, err
			}
			stale = append(stale, unfinished...)
			kept += size
		case path == planPath, p.Search != nil && path == f.Measures(p.Search):
		case IsOwnName(entry.Name) && !strings.HasSuffix(entry.Name, storage.TemporarySuffix):
			stale = append(stale, path)
		}
	}
	return stale, kept, nil
}

// survey returns the files of attempts that did not finish, and the size of the others.
func (u Units) survey(ctx context.Context) (stale []string, kept int64, err error) {
	entries, err := u.Store.List(ctx, u.Path)
	if err != nil {
		return nil, 0, err
	}
	finished := map[string]bool{}
	for _, entry := range entries {
		number, isRecord := strings.CutSuffix(entry.Name, ".json")
		if index, notNumber := strconv.Atoi(number); isRecord && notNumber == nil {
			unit, found, err := u.Recorded(ctx, index)
			if err != nil {
				return nil, 0, err
			}
			finished[number+".json"] = true
			finished[number+"."+unit.Attempt] = found
		}
	}
	for _, entry := range entries {
		if parts := strings.SplitN(entry.Name, ".", 3); len(parts) > 1 && finished[parts[0]+"."+parts[1]] {
			kept += entry.Size
		} else if unitFile.MatchString(entry.Name) {
			stale = append(stale, storage.Join(u.Path, entry.Name))
		} else if isStatesFile(entry.Name) {
			kept += entry.Size
		}
	}
	return stale, kept, nil
}
