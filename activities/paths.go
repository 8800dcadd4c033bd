package activities

import (
	"cmp"
	"context"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/publish"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/pipeline/stream"
)

// Anyone who can submit can name any path in any activity's input, so each goes through here.

func (h *Host) destination(output string) (*publish.Destination, error) {
	if err := h.Roots.Allow(output); err != nil {
		return nil, err
	}
	destination, err := publish.Find(h.Store, output)
	if err != nil {
		return nil, err
	}
	return destination, h.Roots.Allow(destination.Work.Path)
}

// allowSource also allows the Hub cache, which a worker fills itself.
func (h *Host) allowSource(path string) error {
	roots, err := h.Roots.With(source.Cache())
	if err != nil {
		return err
	}
	return roots.AllowTree(source.Folder(path))
}

func (h *Host) allowText(checks job.Checks) error {
	if checks.Text == "" {
		return nil
	}
	return h.Roots.Allow(checks.Text)
}

// Fetch locates a checkpoint, downloading it if need be, and opens it.
func (h *Host) Fetch(ctx context.Context, name string, progress stream.Progress) (job.Location, *codec.Model, error) {
	location, err := source.Locate(ctx, name, progress)
	if err != nil {
		return location, nil, err
	}
	model, err := h.open(ctx, location)
	return location, model, err
}

func (h *Host) open(ctx context.Context, location job.Location) (*codec.Model, error) {
	if err := h.allowSource(location.Path); err != nil {
		return nil, err
	}
	return source.Open(ctx, h.Store, location)
}

// keepApart refuses an output that overlaps anything that the job reads, through links too.
func keepApart(destination *publish.Destination, model *codec.Model, location job.Location) error {
	err := destination.KeepApart(source.Folder(location.Path))
	for _, shard := range model.Checkpoint.Shards() {
		err = cmp.Or(err, destination.KeepApart(shard.Path()))
	}
	return err
}
