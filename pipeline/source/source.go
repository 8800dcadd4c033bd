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
	"github.com/requant-project/requant/container"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/sidefiles"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/hub"
	_ "github.com/requant-project/requant/storage/s3" // serves s3://
)

// OnHub reports whether name means a Hub model. A file or folder of that name wins.
func OnHub(name string) (hub.Repo, bool) {
	repo, isRepo := hub.Parse(name)
	_, err := os.Lstat(name)
	return repo, isRepo && errors.Is(err, fs.ErrNotExist)
}

// MakeAbsolute rewrites an option that is a path, so that it means the same from any working directory.
func MakeAbsolute(option job.Option) (err error) {
	name := option.Field.(*string)
	if !option.IsPath || *name == "" {
		return nil
	}
	if _, onHub := OnHub(*name); !onHub || !option.MayBeHub {
		*name, err = storage.Absolute(*name)
	}
	return err
}

// Folder returns the folder of a model.safetensors or pytorch_model.bin that has a config beside it.
// It returns any other path unchanged.
func (o Opener) Folder(ctx context.Context, path string) string {
	if dir := storage.Dir(path); checkpoint.IsModelFile(filepath.Base(path)) {
		if _, err := o.Store.Stat(ctx, storage.Join(dir, checkpoint.ConfigName)); err == nil {
			return dir
		}
	}
	return path
}

// Opener opens checkpoints within a worker's roots.
type Opener struct {
	Store storage.Store
	Roots *storage.Roots
}

// Allow refuses a checkpoint with any part outside the roots and the Hub cache, which a worker fills itself.
func (o Opener) Allow(ctx context.Context, path string) error {
	roots, err := o.Roots.With(hub.FromEnvironment().CacheDir)
	if err != nil {
		return err
	}
	return roots.AllowTree(o.Folder(ctx, path))
}

// Fetch opens a checkpoint by name, downloading it into the Hub cache if need be. The caller closes it.
func (o Opener) Fetch(ctx context.Context, name string, progress stream.Progress) (job.Location, *codec.Model, error) {
	return o.find(ctx, name, func(client *hub.Client, ctx context.Context, repo hub.Repo) (string, error) {
		return client.Download(ctx, repo, progress)
	})
}

// Peek is Fetch for a caller that needs little but headers. It downloads no model.
func (o Opener) Peek(ctx context.Context, name string) (job.Location, *codec.Model, error) {
	return o.find(ctx, name, (*hub.Client).View)
}

// hubLocator returns the path or URL at which a Hub model can be read.
type hubLocator func(*hub.Client, context.Context, hub.Repo) (string, error)

func (o Opener) find(ctx context.Context, name string, fromHub hubLocator) (job.Location, *codec.Model, error) {
	repo, onHub := OnHub(name)
	if !onHub {
		path, err := storage.Absolute(name)
		if err != nil {
			return job.Location{}, nil, err
		}
		location := job.Location{Path: path, Name: filepath.Base(path)}
		model, err := o.Open(ctx, location)
		return location, model, ExplainMissing(path, err, o.Roots)
	}
	client := hub.FromEnvironment()
	client.Keep, client.Need = sidefiles.ToDownload, sidefiles.ToLoad
	path, err := fromHub(client, ctx, repo)
	if errors.As(err, new(hub.UnknownError)) {
		err = fmt.Errorf("%s%s, and fetching it from the Hub failed: %w", name, notHere, err)
	}
	if err != nil {
		return job.Location{}, nil, ExplainMissing(name, err, o.Roots)
	}
	o.Roots = nil // the Hub's files are open to every job
	location := job.Location{Path: path, Name: name}
	model, err := o.Open(ctx, location)
	return location, model, err
}

// Open opens a checkpoint that Fetch has located. The caller closes it.
func (o Opener) Open(ctx context.Context, location job.Location) (model *codec.Model, err error) {
	// The Hub cache or the working directory may have added to the name that the request gave.
	if err := job.CheckPath(location.Path); err != nil {
		return nil, err
	}
	if err := o.Allow(ctx, location.Path); err != nil {
		return nil, err
	}
	err = stream.Guard(func() error {
		model, err = container.Open(ctx, o.Store, location.Path)
		return err
	})
	return model, err
}
