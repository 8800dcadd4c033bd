package activities

import (
	"context"
	"errors"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
)

// runJob runs a step of a planned conversion under heartbeats.
func runJob[T any](
	ctx context.Context, h *Host, draft job.Draft, step func(*work.Job, stream.Progress) (T, error),
) (T, error) {
	return run(ctx, func(ctx context.Context, progress stream.Progress) (T, error) {
		return withJob(ctx, h, draft, func(j *work.Job) (T, error) { return step(j, progress) })
	})
}

// withJob calls use with a draft's plan and open source.
func withJob[T any](
	ctx context.Context, h *Host, draft job.Draft, use func(*work.Job) (T, error),
) (result T, err error) {
	defer func() { err = h.allowForOutage(err, draft.Request.Source, draft.Request.Output) }()
	if err := draft.Check(); err != nil {
		return result, err
	}
	destination, err := h.destination(draft.Request.Output)
	if err != nil {
		return result, h.blameWorker(err, job.ErrorFailed)
	}
	key := draft.Owner.Run + " " + draft.Plan + " " + destination.Path
	j, release, err := h.jobs.open(ctx, key, func(ctx context.Context) (*work.Job, error) {
		p, err := destination.Work.ReadPlan(ctx, draft.Plan)
		if err != nil {
			return nil, h.blameWorker(err, job.ErrorFailed)
		}
		if err := h.sources().Allow(ctx, p.Source.Path); err != nil {
			return nil, h.blameWorker(err, job.ErrorFailed)
		}
		j, err := destination.Work.Open(ctx, p)
		return j, h.blameWorker(err, job.ErrorRefused)
	})
	if err != nil {
		return result, err
	}
	defer release()
	if result, err = use(j); err != nil && ctx.Err() == nil {
		err = h.findCause(ctx, j, err)
	}
	return result, err
}

// findCause explains the error of a step. A source that changes under a job can cause any kind of error.
// Data counts as bad only if it is in the source, and the source is still the one that was planned.
func (h *Host) findCause(ctx context.Context, j *work.Job, err error) error {
	bad, isBadData := errors.AsType[*job.DataError](err)
	changed := j.CheckSource(ctx)
	switch {
	case job.IsRefusal(changed), changed != nil && isBadData:
		return h.blameWorker(changed, job.ErrorRefused)
	case isBadData && storage.Within(bad.File, j.Path):
		return errors.New("a file that the job wrote is damaged: " + err.Error())
	}
	return err
}
