// Package publish guards a conversion's OUTPUT: it claims it for one job, and fills it
// in one step once the work has passed.
package publish

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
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
	folder := storage.Join(storage.Dir(path), "."+filepath.Base(path)+workSuffix)
	if storage.Dir(path) == path || !storage.IsURL(path) && isFixed(path) {
		folder = storage.Join(path, workSuffix)
	}
	return &Destination{Path: path, Work: work.Folder{Store: store, Path: folder}}, nil
}

// isFixed reports whether dir is a local folder that cannot be replaced.
func isFixed(dir string) bool {
	info, err := os.Stat(dir)
	return err == nil && info.IsDir() && (isMountPoint(dir) || unix.Access(filepath.Dir(dir), unix.W_OK) != nil)
}

func isMountPoint(dir string) bool {
	var self, parent unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, dir, 0, 0, &self) != nil || unix.Statx(unix.AT_FDCWD, filepath.Dir(dir), 0, 0, &parent) != nil {
		return false
	}
	return self.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 || self.Dev_major != parent.Dev_major || self.Dev_minor != parent.Dev_minor
}

// KeepApart refuses a source that the job would write into, or replace.
func (d *Destination) KeepApart(source string) error {
	resolved, err := storage.Resolve(source)
	if err != nil {
		return err
	}
	if storage.Within(d.Path, resolved) || storage.Within(resolved, d.Path) || storage.Within(resolved, d.Work.Path) {
		return job.Refuse("the output %s overlaps the source %s, which is never written to: choose a folder elsewhere", d.Path, source)
	}
	return nil
}

// contents lists what the output holds, apart from our work folder and a filesystem's own.
func (d *Destination) contents(ctx context.Context) ([]storage.Entry, error) {
	self, err := d.Work.Store.Stat(ctx, d.Path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case !self.IsDir:
		return nil, job.Refuse("the output %s is a file; name a folder that is new or empty", d.Path)
	}
	entries, err := d.Work.Store.List(ctx, d.Path)
	return slices.DeleteFunc(entries, func(entry storage.Entry) bool {
		return entry.IsDir && (entry.Name == workSuffix || entry.Name == "lost+found")
	}), err
}

// Check refuses an output that holds anything, unless that is a checkpoint that may be overwritten.
func (d *Destination) Check(ctx context.Context, overwrite bool) error {
	entries, err := d.contents(ctx)
	switch {
	case err != nil || len(entries) == 0:
		return err
	case !checkpoint.Holds(ctx, d.Path):
		return job.Refuse("the output %s is not empty, and holds no checkpoint that --overwrite could replace: choose another folder", d.Path)
	case !overwrite:
		return job.Refuse("the output %s is not empty: it holds a checkpoint, which --overwrite would replace", d.Path)
	}
	return nil
}
