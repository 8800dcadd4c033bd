// Package work lays out the folder in which a conversion builds its output:
//
//	claim.json                        who is writing the output
//	plan-DIGEST.json, begun-RUN
//	units-KEY/00007.ATTEMPT.*         a unit's shard, with its figures and fold factors
//	units-KEY/00007.json              the finished attempt, for a later run to reuse
//	units-KEY/00007.*.activations     the hidden states that a calibrated block saves for the next
//	search-KEY/                       what the search for a target KL has measured
//	files-ATTEMPT/                    the output folder to be
//	publishing.json                   written once the output has passed
//	requant-report.json               the report of a job that the gate stopped
//
// An attempt writes only under names of its own, or replaces a file with an
// equivalent one in one step, so an attempt that stalls and wakes does no harm.
package work

import (
	"context"
	"errors"
	"io/fs"
	"regexp"
	"strings"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/storage"
)

const (
	begunPrefix  = "begun-"
	planPrefix   = "plan-"
	unitsPrefix  = "units-"
	filesPrefix  = "files-"
	searchPrefix = "search-"
)

// Digests have 24 hexadecimal digits, and attempts 12 characters of base 32.
var (
	ownName = regexp.MustCompile(`^((begun|search)-[0-9a-f]{24}|plan-[0-9a-f]{24}\.json|units-([0-9a-f]{24}){1,2}|` +
		`files-[a-z2-7]{12}|requant-report\.(json|html)|requant-tensors\.parquet|.*\.[a-z2-7]{12}\.requant-tmp)$`)
	unitFile = regexp.MustCompile(`^\d{5}\.(json|[a-z2-7]{12})(\.|$)`)
)

// IsOwnName reports whether a name at the top of a work folder is one that requant gives. Nothing else is deleted.
func IsOwnName(name string) bool { return ownName.MatchString(name) }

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

// Measures is the folder of a search's measurements.
func (f Folder) Measures(search *plan.Search) string {
	return storage.Join(f.Path, searchPrefix+search.MeasuresKey)
}

// SavePlan writes a plan beside the folder for its units, and returns its digest.
func (f Folder) SavePlan(ctx context.Context, p *plan.Plan) (string, error) {
	if err := f.Store.MakeDir(ctx, f.Units(p.Key()).Path); err != nil {
		return "", err
	}
	data := p.Marshal()
	digest := plan.Digest(data)
	return digest, storage.WriteFile(ctx, f.Store, f.planPath(digest), data)
}

// ReadPlan returns a plan that SavePlan wrote.
func (f Folder) ReadPlan(ctx context.Context, digest string) (*plan.Plan, error) {
	data, err := storage.ReadFile(ctx, f.Store, f.planPath(digest))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, job.Refuse("this worker cannot see the job's work folder %s: "+
			"it was deleted, or is not on storage that all workers share", f.Path)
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
