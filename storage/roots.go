package storage

import (
	"io/fs"
	"path/filepath"
	"slices"

	"github.com/requant-project/requant/job"
)

// Roots confines a worker to some folders. A nil *Roots allows everything.
type Roots struct{ dirs []string }

// NewRoots resolves the folders under which paths are allowed.
func NewRoots(dirs ...string) (*Roots, error) {
	roots := &Roots{}
	for _, dir := range dirs {
		resolved, err := Resolve(dir)
		if err != nil {
			return nil, err
		}
		roots.dirs = append(roots.dirs, resolved)
	}
	return roots, nil
}

// With returns roots that also allow a folder.
func (r *Roots) With(dir string) (*Roots, error) {
	if r == nil {
		return nil, nil
	}
	return NewRoots(append(slices.Clone(r.dirs), dir)...)
}

// Allow refuses a path that lies outside the roots once its symlinks are followed.
// The message is the same whether or not the path exists.
func (r *Roots) Allow(path string) error {
	if r == nil {
		return nil
	}
	resolved, err := Resolve(path)
	if err != nil || !slices.ContainsFunc(r.dirs, func(dir string) bool { return Within(resolved, dir) }) {
		return job.Refuse("%s is outside the folders that this worker may use (--allow)", path)
	}
	return nil
}

// AllowTree is Allow for a path and for every link below it.
func (r *Roots) AllowTree(path string) error {
	if err := r.Allow(path); err != nil || r == nil || IsURL(path) {
		return err
	}
	seen := map[string]bool{}
	var walk func(path string) error
	walk = func(path string) error {
		resolved, err := Resolve(path)
		if err != nil || seen[resolved] {
			return err
		}
		seen[resolved] = true
		return filepath.WalkDir(resolved, func(below string, entry fs.DirEntry, err error) error {
			if err != nil || entry.Type()&fs.ModeSymlink == 0 {
				return nil // whoever needs an unreadable file will name it
			}
			if err := r.Allow(below); err != nil {
				return err
			}
			return walk(below)
		})
	}
	return walk(path)
}
