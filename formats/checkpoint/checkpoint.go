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
	Store  storage.Reader

	ctx context.Context
	// names lists what Dir holds, in natural order, so that looking for a file costs no request.
	names   []string
	index   string // relative to Dir; empty if none was used
	shards  []*safetensors.File
	tensors []*safetensors.Tensor
	byName  map[string]*safetensors.Tensor
}

// Open opens a model folder or one file of weights, by path or URL. The files beside a single file count only if
// IsModelFile says so. Cancelling ctx ends every read of a remote checkpoint, including later ones.
func Open(ctx context.Context, store storage.Reader, path string) (*Checkpoint, error) {
	folder := &Checkpoint{Dir: path, Store: store, ctx: ctx}
	if storage.IsURL(path) && !strings.HasSuffix(path, shardSuffix) {
		// One request tells both that this is a folder and what it holds.
		if err := folder.list(); err != nil {
			return nil, err
		}
		if len(folder.names) > 0 {
			return folder.open(folder.addFolder)
		}
	}
	entry, err := store.Stat(ctx, path)
	name := filepath.Base(path)
	switch part, _ := parseShardName(name); {
	case err != nil:
		return nil, storage.Classify(path, err)
	case entry.IsDir:
		return folder.open(folder.addFolder)
	case IsModelFile(name):
		return OpenFiles(ctx, store, storage.Dir(path), []string{path})
	case name == ConfigName, strings.HasSuffix(path, indexSuffix):
		return nil, job.Refuse("%s: not a file of weights; name the folder that holds it", path)
	case part.count > 1:
		return nil, job.Refuse("%s: only one of %d shards; name the folder that holds them", path, part.count)
	}
	return OpenFiles(ctx, store, "", []string{path})
}

// OpenFiles opens exactly the given shards, wherever they lie, with the config and other files of dir.
func OpenFiles(ctx context.Context, store storage.Reader, dir string, shardPaths []string) (*Checkpoint, error) {
	c := &Checkpoint{Dir: dir, Store: store, ctx: ctx}
	return c.open(func() error { return c.addShards(shardPaths) })
}

// Of returns the checkpoint that is one open file, and that closes it.
func Of(ctx context.Context, store storage.Reader, file *safetensors.File) (*Checkpoint, error) {
	c := &Checkpoint{Store: store, ctx: ctx, shards: []*safetensors.File{file}}
	return c.open(c.addAllTensors)
}

func (c *Checkpoint) open(addTensors func() error) (*Checkpoint, error) {
	if err := c.readConfig(); err != nil {
		return nil, err
	}
	err := addTensors()
	if err == nil && len(c.tensors) == 0 {
		err = job.Refuse("%s: holds no tensors", c.shards[0].Path())
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	sortNaturally(c.tensors, func(tensor *safetensors.Tensor) string { return tensor.Name })
	return c, nil
}

// list fills in the names, unless that is done already.
func (c *Checkpoint) list() error {
	if c.Dir == "" || c.names != nil {
		return nil
	}
	entries, err := c.Store.List(c.ctx, c.Dir)
	if err != nil {
		return storage.Classify(c.Dir, err)
	}
	for _, entry := range entries {
		c.names = append(c.names, entry.Name)
	}
	sortNames(c.names)
	return nil
}

func (c *Checkpoint) readConfig() (err error) {
	if err := c.list(); err != nil {
		return err
	}
	c.Config, err = c.ReadObject(ConfigName)
	return err
}

// ReadObject returns the JSON object in a file of the folder, or nil if there is no such file.
func (c *Checkpoint) ReadObject(name string) (*Config, error) {
	if !c.Has(name) {
		return nil, nil
	}
	text, err := storage.ReadText(c.ctx, c.Store, c.path(name), maxConfigBytes)
	if err != nil {
		return nil, err
	}
	object, err := ParseConfig(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.path(name), err)
	}
	return object, nil
}

func (c *Checkpoint) path(name string) string {
	if storage.IsURL(c.Dir) {
		return storage.Join(c.Dir, path.Clean(name))
	}
	return filepath.Join(c.Dir, name)
}

// Has reports whether the folder holds a file, or the subfolder that its path starts with. A broken link counts
// as present, so that reading it gives the cause.
func (c *Checkpoint) Has(name string) bool {
	top, _, _ := strings.Cut(path.Clean(name), "/")
	return slices.Contains(c.names, top)
}

// openShards opens files side by side, which hides a remote store's delay. It reports the first in order that fails.
func (c *Checkpoint) openShards(paths []string) error {
	shards, failures := make([]*safetensors.File, len(paths)), make([]error, len(paths))
	var group errgroup.Group
	group.SetLimit(16)
	for i, path := range paths {
		group.Go(func() error {
			shards[i], failures[i] = c.openShard(path)
			return nil
		})
	}
	_ = group.Wait() // failures has the errors
	c.shards = slices.DeleteFunc(shards, func(shard *safetensors.File) bool { return shard == nil })
	return cmp.Or(failures...)
}

func (c *Checkpoint) addShards(paths []string) error {
	if err := c.openShards(paths); err != nil {
		return err
	}
	return c.addAllTensors()
}

func (c *Checkpoint) addAllTensors() error {
	return c.addTensors(func(int, string) bool { return true })
}

// addTensors takes the tensors of the open shards that keep accepts.
func (c *Checkpoint) addTensors(keep func(shard int, name string) bool) error {
	count := 0
	for _, shard := range c.shards {
		count += len(shard.Tensors())
	}
	c.byName = make(map[string]*safetensors.Tensor, count)
	for i, shard := range c.shards {
		for _, tensor := range shard.Tensors() {
			if !keep(i, tensor.Name) {
				continue
			}
			if earlier, found := c.byName[tensor.Name]; found {
				return job.Refuse("%s: tensor %q is also in %s, and no index says which to use",
					shard.Path(), tensor.Name, filepath.Base(earlier.File().Path()))
			}
			c.byName[tensor.Name] = tensor
			c.tensors = append(c.tensors, tensor)
		}
	}
	return nil
}

// Tensors returns every tensor in natural name order (layers.2 before layers.10), in a shared slice.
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
// each shard's name, stamp (size and modification time, or ETag) and header, the index's choices and the config,
// but not the folder's location.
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
