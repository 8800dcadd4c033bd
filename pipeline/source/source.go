// Package source turns the name of a checkpoint, as a user gives it, into something to open.
package source

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/hub"
)

// OnHub reports whether name means a Hub model. A file or folder of that name wins.
func OnHub(name string) (hub.Repo, bool) {
	repo, isRepo := hub.Parse(name)
	_, err := os.Lstat(name)
	return repo, isRepo && errors.Is(err, fs.ErrNotExist)
}

// Absolute returns name in a form that means the same from any working directory.
func Absolute(name string) (string, error) {
	if _, onHub := OnHub(name); onHub || name == "" {
		return name, nil
	}
	return filepath.Abs(name)
}

// Cache is the folder into which Locate downloads.
func Cache() string { return hub.FromEnvironment().CacheDir }

// Folder is what a local name stands for as a whole: the folder of a model.safetensors
// that has a config beside it, and otherwise the path itself.
func Folder(path string) string {
	dir := filepath.Dir(path)
	if _, err := os.Stat(filepath.Join(dir, checkpoint.ConfigName)); err == nil && filepath.Base(path) == checkpoint.ShardName(0, 1) {
		return dir
	}
	return path
}

// Locate finds a checkpoint, and downloads it into the Hub cache if it is not local.
func Locate(ctx context.Context, name string, progress stream.Progress) (job.Location, error) {
	repo, onHub := OnHub(name)
	if !onHub {
		path, err := filepath.Abs(name)
		return job.Location{Path: path, Name: filepath.Base(path)}, err
	}
	client := hub.FromEnvironment()
	client.Keep = checkpoint.Needed
	path, err := client.Download(ctx, repo, progress)
	if err != nil {
		return job.Location{}, fmt.Errorf("%s is not a file or folder here, and fetching it from the Hub failed: %w", name, err)
	}
	return job.Location{Path: path, Name: name}, nil
}

// Open opens a located checkpoint, which the caller closes.
func Open(_ context.Context, _ storage.Store, location job.Location) (model *codec.Model, err error) {
	err = stream.Guard(func() error {
		model, err = codec.OpenPath(location.Path)
		return err
	})
	return model, err
}
