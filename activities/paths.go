package activities

import (
	"cmp"
	"context"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/prepare"
	"github.com/requant-project/requant/pipeline/publish"
	"github.com/requant-project/requant/pipeline/source"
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
	// A link may lead to a path that the result could not name.
	if err := job.CheckPath(destination.Path); err != nil {
		return nil, err
	}
	return destination, h.Roots.Allow(destination.Work.Path)
}

func (h *Host) preparer() prepare.Preparer { return prepare.Preparer{Roots: h.Roots} }

func (h *Host) sources() source.Opener { return source.Opener{Store: h.Store, Roots: h.Roots} }

// keepApart refuses an output that overlaps anything that the job reads, through links too.
func keepApart(ctx context.Context, destination *publish.Destination, model *codec.Model, location job.Location) error {
	err := destination.KeepApart(source.Opener{Store: destination.Work.Store}.Folder(ctx, location.Path))
	for _, shard := range model.Checkpoint.Shards() {
		err = cmp.Or(err, destination.KeepApart(shard.Path()))
	}
	return err
}
