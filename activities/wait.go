package activities

import (
	"context"
	"sync/atomic"

	"github.com/requant-project/requant/job"
)

type waitReasonKey struct{}

// recordWaits is for an activity that may wait on the Hub. run then puts the reason in its heartbeats.
func recordWaits(ctx context.Context) context.Context {
	latest := new(atomic.Value)
	ctx = context.WithValue(ctx, waitReasonKey{}, latest)
	return job.WithWaitListener(ctx, func(reason string) { latest.Store(reason) })
}

func waitReason(ctx context.Context) (reason string) {
	if latest, isRecorded := ctx.Value(waitReasonKey{}).(*atomic.Value); isRecorded {
		reason, _ = latest.Load().(string)
	}
	return reason
}
