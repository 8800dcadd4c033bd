package convert

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"

	"golang.org/x/sync/errgroup"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/formats/sidefiles"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
)

// Files writes everything of an output but its shards and report into a new folder:
// the config, the index, and copies of the source's other files. It returns the attempt's name.
func Files(ctx context.Context, j *work.Job) (string, error) {
	attempt := storage.UniqueName()
	dir := j.Files(attempt)
	// An attempt that wakes after its job has ended must not bring the work folder back.
	if err := j.CheckPresent(ctx); err != nil {
		return "", err
	}
	if err := j.Store.MakeDir(ctx, dir); err != nil {
		return "", err
	}
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(8) // each file waits for a sync
	for name, data := range metadata(j) {
		group.Go(func() error {
			store := storage.NoWiderThan(j.Store, configMode(j))
			return writeAndReadBack(groupCtx, store, storage.Join(dir, name), bytes.NewReader(data), int64(len(data)))
		})
	}
	for _, file := range j.Plan.Files {
		group.Go(func() error { return copyFile(groupCtx, j, dir, file) })
	}
	if err := group.Wait(); err != nil {
		ctx, cancel := storage.CleanupContext(ctx)
		defer cancel()
		return "", errors.Join(err, j.Store.RemoveAll(ctx, dir))
	}
	return attempt, nil
}

// configMode returns the permissions of the source's config, or 0 if that is not a local file.
func configMode(j *work.Job) fs.FileMode {
	info, err := os.Stat(storage.Join(j.Source.Checkpoint.Dir, checkpoint.ConfigName))
	if err != nil || j.Source.Checkpoint.Dir == "" {
		return 0
	}
	return info.Mode()
}

func metadata(j *work.Job) map[string][]byte {
	var shards [][]safetensors.Info
	for _, shard := range j.Plan.Shards() {
		shards = append(shards, j.TensorsOf(shard.Weights))
	}
	return j.Plan.Container().Metadata(j.Plan.Names, shards, j.Plan.Config)
}

func copyFile(ctx context.Context, j *work.Job, dir string, file sidefiles.File) error {
	from := storage.Join(j.Source.Checkpoint.Dir, file.Path)
	original, err := j.Store.Open(ctx, from)
	if err != nil {
		return err
	}
	defer original.Close()
	if sub := path.Dir(file.Path); sub != "." {
		if err := j.Store.MakeDir(ctx, storage.Join(dir, sub)); err != nil {
			return err
		}
	}
	err = writeAndReadBack(ctx, storage.NoWiderThan(j.Store, file.Mode), storage.Join(dir, file.Path), original, file.Size)
	if more, _ := original.Read(make([]byte, 1)); errors.Is(err, io.EOF) || err == nil && more > 0 {
		return job.Refuse("%s has changed since the job was planned: run it again", from)
	}
	return err
}

func writeAndReadBack(ctx context.Context, store storage.Store, path string, content io.Reader, size int64) error {
	meant := sha256.New()
	if err := storage.Write(ctx, store, path, io.TeeReader(content, meant), size); err != nil {
		return err
	}
	stored, err := storage.SHA256(ctx, store, path)
	if err == nil && stored != hex.EncodeToString(meant.Sum(nil)) {
		return fmt.Errorf("%s reads back differently from what was written", path)
	}
	return err
}
