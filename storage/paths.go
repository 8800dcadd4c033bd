package storage

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/requant-project/requant/job"
)

// Resolve returns the absolute form of a local path with every symlink followed,
// as far as the path exists. A link to nothing is refused.
func Resolve(path string) (string, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	resolved, err := filepath.EvalSymlinks(path)
	if !errors.Is(err, fs.ErrNotExist) {
		return resolved, err
	}
	if target, err := os.Readlink(path); err == nil {
		return "", job.Refuse("%s is a link to %s, which does not exist", path, target)
	}
	parent, err := Resolve(filepath.Dir(path))
	return filepath.Join(parent, filepath.Base(path)), err
}

// Within reports whether a resolved path is dir or lies under it.
func Within(path, dir string) bool {
	return strings.HasPrefix(Join(path, ""), Join(dir, ""))
}
