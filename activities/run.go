package activities

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.temporal.io/sdk/activity"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/stream"
)

// heartbeatInterval keeps progress and cancellation quick on a local server. On a cluster,
// where each heartbeat is a write and may be billed, it sends a few for each timeout.
func heartbeatInterval(timeout time.Duration) time.Duration {
	if timeout <= job.LocalHeartbeatTimeout {
		return 200 * time.Millisecond
	}
	return timeout / 6
}

// run does an activity's work under heartbeats, and classifies its error.
func run[T any](ctx context.Context, work func(context.Context, stream.Progress) (T, error)) (result T, err error) {
	var record job.Heartbeat
	if activity.HasHeartbeatDetails(ctx) {
		_ = activity.GetHeartbeatDetails(ctx, &record) // unreadable details only restart the count
	}
	var done, total atomic.Int64
	var waitReason atomic.Value
	beat := func() {
		record.Done, record.Total = done.Load(), total.Load()
		record.Waiting, _ = waitReason.Load().(string)
		activity.RecordHeartbeat(ctx, record)
	}
	var beating sync.WaitGroup
	stop := make(chan struct{})
	ticks := time.Tick(heartbeatInterval(activity.GetInfo(ctx).HeartbeatTimeout))
	beating.Go(func() {
		for {
			select {
			case <-ticks:
				beat()
			case <-stop:
				return
			}
		}
	})
	start := time.Now()
	err = stream.Guard(func() error {
		listening := job.WithWaitListener(ctx, func(reason string) { waitReason.Store(reason) })
		result, err = work(listening, func(d, t int64) { done.Store(d); total.Store(t) })
		return err
	})
	close(stop)
	beating.Wait()
	if err != nil && ctx.Err() == nil {
		countFailure(&record, err, time.Since(start))
		beat()
	}
	return result, classify(ctx, err, record)
}

// runLocal is run for a local activity, which has no heartbeats.
func runLocal[T any](ctx context.Context, work func() (T, error)) (result T, err error) {
	err = stream.Guard(func() error {
		result, err = work()
		return err
	})
	return result, classify(ctx, err, job.Heartbeat{Failures: int(activity.GetInfo(ctx).Attempt)})
}
