// Package container has the ways to store a model's tensors and metadata in files. The units of a job are always
// safetensors files, and a container turns them into the files that are published.
package container

import (
	"context"
	"path"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/container/llamacpp"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/storage"
)

// containers holds each container under the extension of its weights files.
var containers = map[string]Container{
	Default: folder{},

	llamacpp.Extension: llamacpp.Container{},
}

// Default is the extension of a job's units, and of its output unless the target chooses another.
const Default = ".safetensors"

// Container is one way to store a model.
type Container interface {
	// Open reads some weights files as a model, which the caller closes. dir holds the files that go with them.
	Open(ctx context.Context, store storage.Reader, dir string, files []string) (*codec.Model, error)
	// Assemble lays out a weights file for some tensors of a source's units. The file is the returned slices in order,
	// which point into the units wherever they can.
	Assemble(source *codec.Model, tensors []*safetensors.Tensor) ([][]byte, error)
	// Metadata returns the files that describe an output's shards, by name. config is the text of its config.json.
	Metadata(names checkpoint.WeightNames, shards [][]safetensors.Info, config string) map[string][]byte
	// IsSelfContained reports whether one file holds all of a model, its config and tokenizer included.
	IsSelfContained() bool
}

// Named returns the container whose weights files have an extension.
func Named(extension string) (Container, error) {
	container, found := containers[extension]
	if !found {
		return nil, job.Refuse("this version of requant cannot write %s files", extension)
	}
	return container, nil
}

// Open opens the folder or file that a user names, as a model that the caller closes.
func Open(ctx context.Context, store storage.Reader, name string) (*codec.Model, error) {
	if container, found := containers[path.Ext(name)]; found && container.IsSelfContained() {
		if entry, err := store.Stat(ctx, name); err != nil || !entry.IsDir {
			return container.Open(ctx, store, "", []string{name})
		}
	}
	return model.OpenCheckpoint(ctx, store, name)
}
