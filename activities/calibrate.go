package activities

import (
	"context"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/calibrate"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/tensor"
)

// CalibrateBlock quantizes one decoder block on the job's device, and reads it back.
func (a *Activities) CalibrateBlock(ctx context.Context, task job.UnitTask) (job.Unit, error) {
	lend := func(work func(*tensor.Device) error) error { return a.devices.Use(ctx, task.Request.Device, work) }
	return run(ctx, func(progress stream.Progress) (job.Unit, error) {
		return withJob(ctx, a.host, task.Draft, func(j *work.Job) (job.Unit, error) { return calibrate.Block(ctx, j, task, lend, progress) })
	})
}
