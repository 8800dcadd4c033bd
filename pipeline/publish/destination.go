// Package publish guards a conversion's OUTPUT: it claims it for one job, and fills it once
// the work has passed, without touching the user's own files there.
package publish

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/requant-project/requant/formats/sidefiles"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/hub"
)

// workSuffix ends the name of a work folder, and is all of the name of one inside its output.
const workSuffix = ".requant"

// Destination is an OUTPUT and its work folder.
type Destination struct {
	Path string
	Work work.Folder
}

// Find places the work folder of an output: beside it, so that a rename can publish it,
// or inside it where no rename could, as in a mount point or at the top of a bucket.
func Find(store storage.Store, output string) (*Destination, error) {
	path, err := storage.Resolve(output)
	if errors.Is(err, syscall.ENOTDIR) {
		return nil, job.Refuse("%s cannot be created: part of its path is a file", output)
	}
	if err != nil {
		return nil, err
	}
	if isInHubCache(path) {
		return nil, job.Refuse("the output %s is inside the Hub's cache, "+
			"where it would pass for a published model: choose a folder elsewhere", output)
	}
	folder := storage.Join(storage.Dir(path), "."+filepath.Base(path)+workSuffix)
	if storage.Dir(path) == path || !storage.IsURL(path) && isFixed(path) {
		folder = storage.Join(path, workSuffix)
	}
	if info, err := os.Lstat(folder); err == nil && (!info.IsDir() || storage.IsMountPoint(folder)) {
		return nil, job.Refuse("the output %s needs the work folder %s, which is a link, a mount or a file: "+
			"remove it, since work has to be on the output's own filesystem", output, folder)
	}
	return &Destination{Path: path, Work: work.Folder{Store: store, Path: folder}}, nil
}

// cacheEntry matches a path in any cache that huggingface_hub keeps, wherever that is.
var cacheEntry = regexp.MustCompile(`/(models|datasets|spaces)--[^/]+/(snapshots|blobs|refs)(/|$)`)

func isInHubCache(path string) bool {
	if storage.IsURL(path) {
		return false
	}
	cache, err := storage.Resolve(hub.FromEnvironment().CacheDir)
	return cacheEntry.MatchString(path) || err == nil && storage.Within(path, cache)
}

// isFixed reports whether dir is a local folder that cannot be replaced.
func isFixed(dir string) bool {
	info, err := os.Stat(dir)
	return err == nil && info.IsDir() && (storage.IsMountPoint(dir) || unix.Access(filepath.Dir(dir), unix.W_OK) != nil)
}

// KeepApart refuses a source that the job would write into, or replace.
func (d *Destination) KeepApart(source string) error {
	resolved, err := storage.Resolve(source)
	if err != nil {
		return err
	}
	if storage.Within(d.Path, resolved) || storage.Within(resolved, d.Path) || storage.Within(resolved, d.Work.Path) {
		return job.Refuse("the output %s overlaps the source %s, which is never written to: choose a folder elsewhere",
			d.Path, source)
	}
	return nil
}

func (d *Destination) inventory(ctx context.Context) (*inventory, error) {
	self, err := d.Work.Store.Stat(ctx, d.Path)
	if err == nil && !self.IsDir {
		return nil, job.Refuse("the output %s is a file; name a folder that is new or empty", d.Path)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return takeInventory(ctx, d.Work.Store, d.Path)
}

// Check refuses an output unless it is new, empty, a git clone, or a checkpoint that may be overwritten.
func (d *Destination) Check(ctx context.Context, overwrite bool) error {
	old, err := d.inventory(ctx)
	if err != nil {
		return err
	}
	return old.check(overwrite)
}

// SpareUserFiles drops from a plan the documents that the user has put in the output already, and says so.
// It refuses the plan if a file of the user's is in the way of one that loaders need.
func (d *Destination) SpareUserFiles(ctx context.Context, p *plan.Plan, sourceDir string) error {
	old, err := d.inventory(ctx)
	if err != nil {
		return err
	}
	var copied []sidefiles.File
	var kept []string
	for _, file := range p.Files {
		if file.Optional && old.isTaken(file.Path) {
			kept = append(kept, file.Path)
			continue
		}
		if err := d.refuseIfTaken(ctx, old, sourceDir, file.Path); err != nil {
			return err
		}
		copied = append(copied, file)
	}
	p.Files = copied
	if len(kept) > 0 {
		note := "The output folder keeps its own " + strings.Join(kept, ", ") + ", in place of the source's."
		p.Overview.Notes = append(p.Overview.Notes, note)
	}
	return d.refuseShardsIfTaken(old, p.ShardNames())
}

const takenMessage = "the new checkpoint needs %s, and the output %s has something there that requant did not write: " +
	"move it elsewhere"

// refuseShardsIfTaken refuses to put weights files where the user has files.
func (d *Destination) refuseShardsIfTaken(old *inventory, names []string) error {
	if i := slices.IndexFunc(names, old.isTaken); i >= 0 {
		return job.Refuse(takenMessage, names[i], d.Path)
	}
	return old.Err()
}

// refuseIfTaken refuses to put a file from a folder into the output, if the user has another one at its path.
func (d *Destination) refuseIfTaken(ctx context.Context, old *inventory, from, relative string) error {
	if !old.isTaken(relative) {
		return old.Err()
	}
	digest, err := storage.SHA256(ctx, d.Work.Store, storage.Join(from, relative))
	if err != nil {
		return err
	}
	if isSame, err := old.holds(ctx, d.Work.Store, relative, digest); isSame || err != nil {
		return err
	}
	return job.Refuse(takenMessage, relative, d.Path)
}
