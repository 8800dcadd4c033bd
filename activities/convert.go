package activities

import (
	"context"

	"go.temporal.io/sdk/activity"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/calibrate"
	"github.com/requant-project/requant/pipeline/convert"
	"github.com/requant-project/requant/pipeline/prepare"
	"github.com/requant-project/requant/pipeline/search"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/tensor"
)

// Plan fetches the source, plans the conversion and saves the plan in the work folder.
func (a *Activities) Plan(ctx context.Context, task job.Task) (job.Planned, error) {
	return run(ctx, func(ctx context.Context, progress stream.Progress) (planned job.Planned, err error) {
		if err := task.Request.Normalize(); err != nil {
			return planned, err
		}
		destination, err := a.host.destination(task.Request.Output)
		if err != nil {
			return planned, err
		}
		location, model, err := a.host.sources().Fetch(ctx, task.Request.Source, progress)
		if err != nil {
			return planned, err
		}
		defer model.Close()
		if err := keepApart(ctx, destination, model, location); err != nil {
			return planned, err
		}
		preparer := prepare.Preparer{Roots: a.host.Roots, Progress: progress, Work: &destination.Work}
		p, checks, err := preparer.Conversion(ctx, model, location, task.Request)
		if err != nil {
			return planned, err
		}
		if err := destination.SpareUserFiles(ctx, p, model.Checkpoint.Dir); err != nil {
			return planned, err
		}
		planned = job.Planned{Stages: p.Stages(), Summary: p.Overview, Checks: checks, NeedsAssembly: p.NeedsAssembly()}
		if err := a.addDevices(ctx, task.Request.Device, &planned.Checks); err != nil {
			return planned, err
		}
		planned.Digest, err = destination.Begin(ctx, p, task.Owner)
		return planned, err
	})
}

// CopyFiles writes the output's config, index and other files, and returns the attempt's name.
func (a *Activities) CopyFiles(ctx context.Context, draft job.Draft) (string, error) {
	return runJob(ctx, a.host, draft, func(j *work.Job, _ stream.Progress) (string, error) {
		return convert.Files(ctx, j)
	})
}

// ConvertShard writes one shard and reads it back.
func (a *Activities) ConvertShard(ctx context.Context, task job.UnitTask) (job.Unit, error) {
	return runJob(ctx, a.host, task.Draft, func(j *work.Job, progress stream.Progress) (job.Unit, error) {
		return convert.Shard(ctx, j, task, progress)
	})
}

// Backpropagate takes one batch of the calibration tokens through the source and back, on the job's devices.
func (a *Activities) Backpropagate(ctx context.Context, task job.BackwardTask) error {
	withDevices := func(use func(tensor.Group) error) error { return a.devices.Use(ctx, task.Request.Device, use) }
	_, err := runJob(ctx, a.host, task.Draft, func(j *work.Job, progress stream.Progress) (any, error) {
		return nil, calibrate.Backpropagate(ctx, j, task.Batch, calibrate.Hooks{WithDevices: withDevices, Progress: progress})
	})
	return err
}

// CalibrateBlock quantizes one decoder block on the job's devices, and reads it back.
func (a *Activities) CalibrateBlock(ctx context.Context, task job.UnitTask) (job.Unit, error) {
	// A signal that is lost only delays the next block until this one has finished.
	signal := func() {
		err := a.host.Cluster.Signal(ctx, job.SignalFirstBatch, task.Index)
		if err != nil && ctx.Err() == nil {
			activity.GetLogger(ctx).Warn("The next block could not be started early", "error", err)
		}
	}
	withDevices := func(use func(tensor.Group) error) error { return a.devices.Use(ctx, task.Request.Device, use) }
	return runJob(ctx, a.host, task.Draft, func(j *work.Job, progress stream.Progress) (job.Unit, error) {
		hooks := calibrate.Hooks{WithDevices: withDevices, Progress: progress, OnFirstBatch: func() { go signal() }}
		return calibrate.Block(ctx, j, task, hooks)
	})
}

// Search chooses, on the job's first device, the modules that get more bits, and saves the plan for them.
func (a *Activities) Search(ctx context.Context, task job.SearchTask) (job.Choice, error) {
	return runJob(ctx, a.host, task.Baseline, func(j *work.Job, progress stream.Progress) (c job.Choice, err error) {
		err = a.devices.Use(ctx, task.Baseline.Request.Device, func(group tensor.Group) error {
			c, err = search.Choose(ctx, j, task, group[0], progress)
			return err
		})
		return c, err
	})
}

// Assemble regroups a draft's units into the output's shards.
func (a *Activities) Assemble(ctx context.Context, draft job.Draft) ([]job.Shard, error) {
	return runJob(ctx, a.host, draft, func(j *work.Job, progress stream.Progress) ([]job.Shard, error) {
		return convert.Assemble(ctx, j, draft, progress)
	})
}
