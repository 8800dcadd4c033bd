// Package checkpoint reads a Hugging Face model folder: its config, its safetensors or PyTorch shards as one set of
// tensors, and the other files that belong with them.
package checkpoint

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/requant-project/requant/formats/internal/inputfile"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

const (
	maxConfigBytes = 64 << 20
	maxIndexBytes  = 256 << 20
)

// Checkpoint is an open model. It is safe for concurrent readers.
type Checkpoint struct {
	// Dir is the folder that holds the config, the tokenizer and other files. It is empty for a lone
	// file of weights, whose neighbours have nothing to do with it.
	Dir    string
	Config *Config // nil if there is none

	ctx context.Context
	// remote holds what is in a remote Dir, by name, so that looking for a file costs no request.
	remote  map[string]storage.Entry
	index   string // relative to Dir; empty if none was used
	shards  []*safetensors.File
	tensors []*safetensors.Tensor
	byName  map[string]*safetensors.Tensor
}

// Open opens a model folder or one file of weights, by path or URL. The files beside a single file count only if
// IsModelFile says so. Cancelling ctx ends every read of a remote checkpoint, including later ones.
func Open(ctx context.Context, path string) (*Checkpoint, error) {
	if storage.IsURL(path) && !strings.HasSuffix(path, shardSuffix) {
		// One request tells both that this is a folder and what it holds.
		if listing, err := listRemote(ctx, path); err != nil {
			return nil, err
		} else if len(listing) > 0 {
			return open(ctx, &Checkpoint{Dir: path, remote: listing}, (*Checkpoint).addFolder)
		}
	}
	entry, err := storage.Any{}.Stat(ctx, path)
	switch {
	case err != nil:
		return nil, inputfile.Classify(path, err)
	case entry.IsDir:
		return open(ctx, &Checkpoint{Dir: path}, (*Checkpoint).addFolder)
	case IsModelFile(filepath.Base(path)):
		return OpenFiles(ctx, storage.Dir(path), []string{path})
	case filepath.Base(path) == ConfigName, strings.HasSuffix(path, indexSuffix):
		return nil, job.Refuse("%s: not a file of weights; name the folder that holds it", path)
	}
	if part, ok := parseShardName(filepath.Base(path)); ok && part.count > 1 {
		return nil, job.Refuse("%s: only one of %d shards; name the folder that holds them", path, part.count)
	}
	return OpenFiles(ctx, "", []string{path})
}

// OpenFiles opens exactly the given shards, wherever they lie, with the config and other files of dir.
func OpenFiles(ctx context.Context, dir string, shardPaths []string) (*Checkpoint, error) {
	return open(ctx, &Checkpoint{Dir: dir}, func(c *Checkpoint) error { return c.addShards(shardPaths) })
}

func open(ctx context.Context, c *Checkpoint, addTensors func(*Checkpoint) error) (_ *Checkpoint, err error) {
	c.ctx = ctx
	if c.remote == nil && storage.IsURL(c.Dir) {
		c.remote, err = listRemote(ctx, c.Dir)
	}
	if err == nil {
		err = c.readConfig()
	}
	if err == nil {
		err = addTensors(c)
	}
	if err == nil && len(c.byName) == 0 {
		where := c.Dir
		if len(c.shards) > 0 {
			where = c.shards[0].Path()
		}
		err = job.Refuse("%s: holds no tensors", where)
	}
	if err != nil {
		_ = c.Close() // the first error matters more
		return nil, err
	}
	sortNaturally(c.tensors, func(tensor *safetensors.Tensor) string { return tensor.Name })
	return c, nil
}

func (c *Checkpoint) readConfig() error {
	if !c.Has(ConfigName) {
		return nil
	}
	text, err := inputfile.ReadText(c.ctx, c.path(ConfigName), maxConfigBytes)
	if err != nil {
		return err
	}
	if c.Config, err = ParseConfig(text); err != nil {
		return fmt.Errorf("%s: %w", c.path(ConfigName), err)
	}
	return nil
}

func (c *Checkpoint) path(name string) string {
	if storage.IsURL(c.Dir) {
		return storage.Join(c.Dir, path.Clean(name))
	}
	return filepath.Join(c.Dir, name)
}

// Has reports whether the folder holds a file, at the cost of no request. It counts a broken link, or a name
// that cannot be examined, as present: reading it then gives the cause.
func (c *Checkpoint) Has(name string) bool {
	if c.Dir == "" {
		return false
	}
	if c.remote != nil {
		top, _, _ := strings.Cut(path.Clean(name), "/")
		_, found := c.remote[top]
		return found
	}
	_, err := os.Lstat(c.path(name))
	return !errors.Is(err, os.ErrNotExist)
}

// openShards opens files side by side, which hides a remote store's delay. It reports the first in order that fails.
func (c *Checkpoint) openShards(paths []string) error {
	shards, failures := make([]*safetensors.File, len(paths)), make([]error, len(paths))
	var group errgroup.Group
	group.SetLimit(16)
	for i, path := range paths {
		group.Go(func() error {
			shards[i], failures[i] = openShard(c.ctx, path)
			return nil
		})
	}
	_ = group.Wait() // failures has the errors
	c.shards = slices.DeleteFunc(shards, func(shard *safetensors.File) bool { return shard == nil })
	count := 0
	for _, shard := range c.shards {
		count += len(shard.Tensors())
	}
	c.byName = make(map[string]*safetensors.Tensor, count)
	return cmp.Or(failures...)
}

func (c *Checkpoint) addShards(paths []string) error {
	if err := c.openShards(paths); err != nil {
		return err
	}
	for _, shard := range c.shards {
		for _, tensor := range shard.Tensors() {
			if err := c.addTensor(tensor); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *Checkpoint) addTensor(tensor *safetensors.Tensor) error {
	if earlier, found := c.byName[tensor.Name]; found {
		return job.Refuse("%s: tensor %q is also in %s, and no index says which to use",
			tensor.File().Path(), tensor.Name, filepath.Base(earlier.File().Path()))
	}
	c.byName[tensor.Name] = tensor
	c.tensors = append(c.tensors, tensor)
	return nil
}

// Tensors returns every tensor in natural name order (layers.2 before layers.10). The caller must not change the slice.
func (c *Checkpoint) Tensors() []*safetensors.Tensor { return c.tensors }

// Tensor finds a tensor by name, in whichever shard it lies.
func (c *Checkpoint) Tensor(name string) (*safetensors.Tensor, bool) {
	tensor, found := c.byName[name]
	return tensor, found
}

// Context returns the context that the checkpoint was opened with, for reading other files of its folder.
func (c *Checkpoint) Context() context.Context { return c.ctx }

// Shards returns the open files.
func (c *Checkpoint) Shards() []*safetensors.File { return c.shards }

// Close unmaps every shard.
func (c *Checkpoint) Close() error {
	var err error
	for _, shard := range c.shards {
		err = errors.Join(err, shard.Close())
	}
	return err
}

// Identity returns a digest that changes when the source is replaced, without reading any weights. It covers
// each shard's name, stamp (size and modification time, or ETag) and header, the index's choices and the config, but not the
// folder's location.
func (c *Checkpoint) Identity() (string, error) {
	digest := sha256.New()
	for _, shard := range c.shards {
		if shard.Bytes() == nil {
			return "", fmt.Errorf("%s: %w", shard.Path(), os.ErrClosed)
		}
		fmt.Fprintf(digest, "%q %s %d\n", filepath.Base(shard.Path()), shard.Stamp(), len(shard.Header()))
		digest.Write(shard.Header())
		for _, tensor := range shard.Tensors() {
			if c.byName[tensor.Name] != tensor {
				fmt.Fprintf(digest, "without %q\n", tensor.Name)
			}
		}
	}
	digest.Write(c.Config.Bytes())
	return hex.EncodeToString(digest.Sum(nil)), nil
}
