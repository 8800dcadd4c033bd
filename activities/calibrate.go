package activities

import (
	"context"

	"go.temporal.io/sdk/activity"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/calibrate"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/tensor"
)

// CalibrateBlock quantizes one decoder block on the job's device, and reads it back.
func (a *Activities) CalibrateBlock(ctx context.Context, task job.UnitTask) (job.Unit, error) {
	// A signal that is lost only delays the next block until this one has finished.
	signal := func() {
		err := a.host.Cluster.Signal(ctx, job.SignalFirstBatch, task.Index)
		if err != nil && ctx.Err() == nil {
			activity.GetLogger(ctx).Warn("The next block could not be started early", "error", err)
		}
	}
	lend := func(use func(*tensor.Device) error) error { return a.devices.Use(ctx, task.Request.Device, use) }
	return runJob(ctx, a.host, task.Draft, func(j *work.Job, progress stream.Progress) (job.Unit, error) {
		hooks := calibrate.Hooks{WithDevice: lend, Progress: progress, OnFirstBatch: func() { go signal() }}
		return calibrate.Block(ctx, j, task, hooks)
	})
}
