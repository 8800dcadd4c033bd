package work

import (
	"context"
	"io/fs"
	"os"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/reader"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/storage"
)

// Job is a planned conversion with its source open. It is safe for concurrent use.
type Job struct {
	Folder
	Plan *plan.Plan
	// Units has a Store whose files are as private as the source's weights.
	Units  Units
	Source *codec.Model
}

// Open opens a plan's source, which must still be the one that was planned.
func (f Folder) Open(ctx context.Context, p *plan.Plan) (*Job, error) {
	model, err := openUnchanged(ctx, f, p)
	if err != nil {
		return nil, err
	}
	units := f.Units(p.Key())
	units.Store = storage.NoWiderThan(f.Store, narrowestMode(model.Checkpoint))
	return &Job{Folder: f, Plan: p, Units: units, Source: p.View(model)}, nil
}

// narrowestMode returns the rights that all of a source's shards give, or 0 for a remote source.
func narrowestMode(source *checkpoint.Checkpoint) fs.FileMode {
	mode := fs.ModePerm
	for _, shard := range source.Shards() {
		info, err := os.Stat(shard.Path())
		if err != nil {
			return 0
		}
		mode &= info.Mode() | 0o600
	}
	return mode
}

// Close unmaps the source.
func (j *Job) Close() error { return j.Source.Close() }

// CheckPresent fails if the work folder is gone.
func (j *Job) CheckPresent(ctx context.Context) error {
	_, err := j.Store.Stat(ctx, j.Path)
	return err
}

// CheckSource refuses a source that has changed since it was planned.
func (j *Job) CheckSource(ctx context.Context) error {
	model, err := openUnchanged(ctx, j.Folder, j.Plan)
	if err != nil {
		return err
	}
	return model.Close()
}

func openUnchanged(ctx context.Context, f Folder, p *plan.Plan) (*codec.Model, error) {
	model, err := source.Opener{Store: f.Store}.Open(ctx, p.Source)
	if err != nil {
		return nil, err
	}
	identity, err := model.Checkpoint.Identity()
	settings := p.Settings // which a plan of version 1 lacks
	if err == nil && settings != "" {
		settings, err = model.Checkpoint.SettingsDigest()
	}
	if err == nil && (identity != p.Identity || settings != p.Settings) {
		err = job.Refuse("%s has changed since the job was planned: run it again", p.Source.Path)
	}
	if err != nil {
		model.Close()
		return nil, err
	}
	return model, nil
}

// OpenShards opens the files of units as a model, under the config in an attempt's Files folder.
func (j *Job) OpenShards(ctx context.Context, files string, shards ...string) (*codec.Model, error) {
	return reader.Open(checkpoint.OpenFiles(ctx, j.Store, j.Files(files), shards))
}

// OpenDraft opens the whole of an unpublished output: the files that Assemble wrote or, before that, the units.
func (j *Job) OpenDraft(ctx context.Context, draft job.Draft) (*codec.Model, error) {
	var shards []string
	for _, shard := range draft.ShardFiles() {
		shards = append(shards, j.Units.Named(shard.File))
	}
	if len(draft.Shards) == 0 {
		return j.OpenShards(ctx, draft.Files, shards...)
	}
	return j.Plan.Container().Open(ctx, j.Store, j.Files(draft.Files), shards)
}

// Weights returns the source's weights that a unit holds.
func (j *Job) Weights(index int) []*codec.Weight {
	var weights []*codec.Weight
	for _, entry := range j.Plan.Units[index].Weights {
		weight, _ := j.Source.Weight(entry.Name) // the source is the one that was planned
		weights = append(weights, weight)
	}
	return weights
}

// Tensors lists what a unit's shard stores.
func (j *Job) Tensors(index int) []safetensors.Info { return j.TensorsOf(j.Plan.Units[index].Weights) }

// TensorsOf lists what the output stores for some of the plan's weights.
func (j *Job) TensorsOf(entries []plan.Entry) (tensors []safetensors.Info) {
	for _, entry := range entries {
		weight, _ := j.Source.Weight(entry.Name) // the source is the one that was planned
		tensors = append(tensors, j.Plan.Tensors(weight, entry)...)
	}
	return tensors
}
