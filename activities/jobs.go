package activities

import (
	"context"
	"fmt"
	"os"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/work"
)

// withJob lends work a draft's plan and open source.
func withJob[T any](ctx context.Context, h *Host, draft job.Draft, use func(*work.Job) (T, error)) (result T, err error) {
	if err := draft.Check(); err != nil {
		return result, err
	}
	destination, err := h.destination(draft.Request.Output)
	if err != nil {
		return result, blameWorker(err)
	}
	key := draft.Owner.Run + " " + draft.Plan + " " + destination.Path
	j, release, err := h.jobs.open(ctx, key, func(ctx context.Context) (*work.Job, error) {
		p, err := destination.Work.ReadPlan(ctx, draft.Plan)
		if err != nil {
			return nil, blameWorker(err)
		}
		if err := h.sources().Allow(ctx, p.Source.Path); err != nil {
			return nil, blameWorker(err)
		}
		return destination.Work.Open(ctx, p)
	})
	if err != nil {
		return result, err
	}
	defer release()
	if result, err = use(j); err != nil && ctx.Err() == nil {
		// A source that changes under a job shows up as any kind of error.
		if changed := j.CheckSource(ctx); job.IsRefusal(changed) {
			err = changed
		}
	}
	return result, err
}

// blameWorker is for a job that another worker has planned and this one cannot open. That is
// no fault of the input: the step is tried again, and if the job fails its finished units are kept.
func blameWorker(err error) error {
	if !job.IsRefusal(err) {
		return err
	}
	hostname, _ := os.Hostname()
	return fmt.Errorf("on %s: %s", hostname, err.Error())
}
