package activities

import (
	"context"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/search"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/tensor"
)

// Search chooses, on the job's device, the modules that stay dense, and saves the plan for them.
func (a *Activities) Search(ctx context.Context, task job.SearchTask) (job.Choice, error) {
	return runJob(ctx, a.host, task.Baseline, func(j *work.Job, progress stream.Progress) (choice job.Choice, err error) {
		err = a.devices.Use(ctx, task.Baseline.Request.Device, func(dev *tensor.Device) error {
			choice, err = search.Choose(ctx, j, task, dev, progress)
			return err
		})
		return choice, err
	})
}
