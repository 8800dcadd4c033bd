package activities

import (
	"context"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/publish"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/storage"
)

// Claim takes the output for a job, and refuses one that is in use. It is a local activity.
func (a *Activities) Claim(ctx context.Context, task job.Task) (job.Claimed, error) {
	return runLocal(ctx, func() (job.Claimed, error) {
		destination, err := a.host.claim(ctx, task)
		if err != nil {
			return job.Claimed{}, err
		}
		finished, err := destination.Recover(ctx, task.Request)
		if err != nil {
			return job.Claimed{}, err
		}
		if !finished {
			return job.Claimed{}, destination.Check(ctx, task.Request.Overwrite)
		}
		saved, err := storage.ReadFile(ctx, a.host.Store, storage.Join(destination.Path, report.FileName))
		if err != nil {
			return job.Claimed{}, err
		}
		result, err := newResult(saved, destination.Path)
		return job.Claimed{Finished: &result}, err
	})
}

func (h *Host) claim(ctx context.Context, task job.Task) (*publish.Destination, error) {
	destination, err := h.destination(task.Request.Output)
	if err != nil {
		return nil, err
	}
	if _, onHub := source.OnHub(task.Request.Source); !onHub {
		if err := h.sources().Allow(ctx, task.Request.Source); err != nil {
			return nil, err
		}
		if err := destination.KeepApart(h.sources().Folder(ctx, task.Request.Source)); err != nil {
			return nil, err
		}
	}
	h.unlock(destination.Path) // an earlier attempt's
	claim := publish.Claim{Task: task, Server: h.Cluster.Name()}
	lock, err := destination.Claim(ctx, claim, h.Cluster.Running)
	if err != nil {
		return nil, err
	}
	if claim.Server != "" {
		return destination, lock.Close()
	}
	h.locks.Store(destination.Path, lock)
	return destination, nil
}

// Publish makes a draft that has passed the output.
func (a *Activities) Publish(ctx context.Context, draft job.Draft) error {
	_, err := run(ctx, func(ctx context.Context, _ stream.Progress) (any, error) {
		if err := draft.Check(); err != nil {
			return nil, err
		}
		destination, err := a.host.destination(draft.Request.Output)
		if err != nil {
			return nil, a.host.blameWorker(err, job.ErrorRefused)
		}
		return nil, a.host.allowForOutage(destination.Publish(ctx, draft), destination.Path)
	})
	return err
}

// Release gives up a job's claim and tidies its work folder. It is a local activity,
// so that a cancelled job is cleaned up at once however busy the workers are.
func (a *Activities) Release(ctx context.Context, release job.Release) error {
	_, err := runLocal(ctx, func() (any, error) {
		destination, err := a.host.destination(release.Request.Output)
		if err != nil {
			return nil, err
		}
		defer a.host.unlock(destination.Path)
		return nil, destination.Release(ctx, release.Owner, release.Discard)
	})
	return err
}
