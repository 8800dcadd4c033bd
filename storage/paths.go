package storage

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/requant-project/requant/job"
)

// Absolute returns a path or URL in a form that means the same from any working directory.
func Absolute(path string) (string, error) {
	if !IsURL(path) {
		return filepath.Abs(path)
	}
	scheme, rest, _ := strings.Cut(path, "://")
	rest = strings.TrimRight(rest, "/")
	switch bucket, _, _ := strings.Cut(rest, "/"); {
	case strings.Contains(bucket, ":"):
		return "", job.Refuse("a URL must not hold credentials or a port: workers take those from their environment")
	case !fs.ValidPath(rest) || rest == ".":
		// Some servers resolve "..", which would lead out of a worker's roots.
		return "", job.Refuse(`%s has an empty, "." or ".." part`, path)
	}
	return scheme + "://" + rest, nil
}

// Resolve is Absolute with every symlink followed, as far as the path exists. A link to nothing is refused.
func Resolve(path string) (string, error) {
	path, err := Absolute(path)
	if err != nil || IsURL(path) {
		return path, err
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
