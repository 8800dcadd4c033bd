package work

import (
	"context"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/source"
)

// Job is a planned conversion with its source open. It is safe for concurrent use.
type Job struct {
	Folder
	Plan   *plan.Plan
	Units  Units
	Source *codec.Model
}

// Open opens a plan's source, which must still be the one that was planned.
func (f Folder) Open(ctx context.Context, p *plan.Plan) (*Job, error) {
	model, err := openUnchanged(ctx, f, p)
	if err != nil {
		return nil, err
	}
	return &Job{Folder: f, Plan: p, Units: f.Units(p.Key()), Source: plan.View(model, p.Encoding.To)}, nil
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
	if err == nil && identity != p.Identity {
		err = job.Refuse("%s has changed since the job was planned: run it again", p.Source.Path)
	}
	if err != nil {
		model.Close()
		return nil, err
	}
	return model, nil
}

// OpenShards opens shard files as a model, under the config in an attempt's Files folder.
func (j *Job) OpenShards(ctx context.Context, files string, shards ...string) (*codec.Model, error) {
	return codec.Adopt(checkpoint.OpenFiles(ctx, j.Files(files), shards))
}

// OpenDraft opens the whole of an unpublished output.
func (j *Job) OpenDraft(ctx context.Context, draft job.Draft) (*codec.Model, error) {
	var shards []string
	for index, unit := range draft.Units {
		shards = append(shards, j.Units.Shard(index, unit.Attempt))
	}
	return j.OpenShards(ctx, draft.Files, shards...)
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
func (j *Job) Tensors(index int) []safetensors.Info {
	var tensors [][]safetensors.Info
	for i, weight := range j.Weights(index) {
		tensors = append(tensors, j.Plan.Tensors(weight, j.Plan.Units[index].Weights[i]))
	}
	return slices.Concat(tensors...)
}
