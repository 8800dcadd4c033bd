package activities

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/worker"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/stream"
)

const (
	heartbeatInterval = 200 * time.Millisecond
	// maxFailures is how many errors an activity may return before the job fails.
	maxFailures = 5
)

// run does an activity's work under heartbeats, and classifies its error.
func run[T any](ctx context.Context, work func(stream.Progress) (T, error)) (result T, err error) {
	var before job.Heartbeat
	if activity.HasHeartbeatDetails(ctx) {
		_ = activity.GetHeartbeatDetails(ctx, &before) // unreadable details only restart the count
	}
	var done, total atomic.Int64
	beat := func(failures int) {
		activity.RecordHeartbeat(ctx, job.Heartbeat{Done: done.Load(), Total: total.Load(), Failures: failures, Waiting: waitReason(ctx)})
	}
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		ticker := time.NewTicker(heartbeatInterval)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				beat(before.Failures)
			case <-stop:
				return
			}
		}
	}()
	err = stream.Guard(func() error {
		result, err = work(func(d, t int64) { done.Store(d); total.Store(t) })
		return err
	})
	close(stop)
	<-stopped
	if err != nil && ctx.Err() == nil {
		beat(before.Failures + 1)
	}
	return result, classify(ctx, err, before.Failures+1)
}

// runLocal is run for a local activity, which has no heartbeats.
func runLocal[T any](ctx context.Context, work func() (T, error)) (result T, err error) {
	err = stream.Guard(func() error {
		result, err = work()
		return err
	})
	return result, classify(ctx, err, int(activity.GetInfo(ctx).Attempt))
}

// lasting are the faults of a machine that a retry within seconds would meet again.
var lasting = []error{fs.ErrPermission, syscall.ENOSPC, syscall.EDQUOT, syscall.EROFS, syscall.EFBIG, syscall.ENAMETOOLONG}

// classify decides whether Temporal tries again. The server reads only the outermost
// error, so the result carries the whole message and wraps nothing.
func classify(ctx context.Context, err error, failures int) error {
	final := func(kind string) error { return temporal.NewNonRetryableApplicationError(err.Error(), kind, nil) }
	switch {
	case err == nil:
		return nil
	case errors.Is(context.Cause(ctx), worker.ErrWorkerShutdown):
		return temporal.NewApplicationError("its worker shut down", job.ErrorFailed)
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.As(err, new(*job.UsageError)):
		return final(job.ErrorUsage)
	case job.IsRefusal(err):
		return final(job.ErrorRefused)
	case failures >= maxFailures || slices.ContainsFunc(lasting, func(cause error) bool { return errors.Is(err, cause) }):
		return final(job.ErrorFailed)
	}
	return temporal.NewApplicationError(err.Error(), job.ErrorFailed)
}
