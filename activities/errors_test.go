package activities

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"syscall"
	"testing"
	"time"
	"unicode/utf8"

	"go.temporal.io/sdk/temporal"

	"github.com/requant-project/requant/job"
)

type namedCluster struct {
	Cluster
	name string
}

func (c namedCluster) Name() string { return c.name }

var (
	sharedHost  = &Host{Cluster: namedCluster{name: "cluster"}}
	privateHost = &Host{Cluster: namedCluster{}}
	errDenied   = fmt.Errorf("s3://bucket/key: %w (ExpiredToken)", fs.ErrPermission)
)

func classified(t *testing.T, err error, record job.Heartbeat) *temporal.ApplicationError {
	t.Helper()
	got, found := errors.AsType[*temporal.ApplicationError](classify(context.Background(), err, record))
	if !found {
		t.Fatalf("%v is not classified", err)
	}
	return got
}

func TestOnlyTransientFaultsAreTriedAgain(t *testing.T) {
	nan, changed := job.RefuseData("model.safetensors", "holds NaN"), job.Refuse("has changed")
	for _, c := range []struct {
		err            error
		failures       int
		kind           string
		final, badData bool
	}{
		{&job.UsageError{Flag: "to", Problem: "is wrong"}, 1, job.ErrorUsage, true, false},
		{nan, 1, job.ErrorRefused, true, true},
		{changed, 1, job.ErrorRefused, true, false},
		{syscall.ENOSPC, 1, job.ErrorFailed, true, false},
		{syscall.EACCES, 1, job.ErrorFailed, true, false},
		{errDenied, 1, job.ErrorFailed, false, false},
		{io.ErrUnexpectedEOF, maxFailures - 1, job.ErrorFailed, false, false},
		{io.ErrUnexpectedEOF, maxFailures, job.ErrorFailed, true, false},
		{sharedHost.blameWorker(changed, job.ErrorRefused), 1, job.ErrorFailed, false, false},
		{sharedHost.blameWorker(nan, job.ErrorRefused), maxFailures, job.ErrorRefused, true, false},
		{privateHost.blameWorker(nan, job.ErrorRefused), 1, job.ErrorRefused, true, false},
		{sharedHost.allowForOutage(nan, "s3://bucket"), 1, job.ErrorRefused, true, true},
		{sharedHost.allowForOutage(syscall.ENOSPC, "s3://bucket"), 1, job.ErrorFailed, true, false},
		{sharedHost.allowForOutage(io.ErrUnexpectedEOF, "/disk"), maxFailures, job.ErrorFailed, true, false},
	} {
		wrapped := fmt.Errorf("shard 3: %w", c.err)
		got := classified(t, wrapped, job.Heartbeat{Failures: c.failures})
		var details job.RefusalDetails
		_ = got.Details(&details) // most have none
		if got.Type() != c.kind || got.NonRetryable() != c.final || got.Message() != wrapped.Error() ||
			details.BadData != c.badData {
			t.Errorf("failure %d with %q becomes %v, %+v", c.failures, c.err, got, details)
		}
	}
}

// retryUntilFinal fails attempts of some length, and returns their number and the time from the first to the last.
func retryUntilFinal(t *testing.T, err error, record job.Heartbeat, took time.Duration) (attempts int, span time.Duration) {
	t.Helper()
	for attempts = 1; attempts < 200; attempts++ {
		countFailure(&record, err, took)
		got := classified(t, err, record)
		if span += took + got.NextRetryDelay(); got.NonRetryable() {
			return attempts, span
		}
	}
	t.Fatalf("%v uses up a step's attempts", err)
	return 0, 0
}

func TestBucketOutageIsWaitedOut(t *testing.T) {
	shared, private := sharedHost.allowForOutage(errDenied, "/disk", "s3://bucket"), privateHost.allowForOutage(errDenied,
		"s3://bucket")
	if _, span := retryUntilFinal(t, shared, job.Heartbeat{}, 0); span != 10*time.Minute {
		t.Errorf("a cluster gives up after %v", span)
	}
	if _, span := retryUntilFinal(t, private, job.Heartbeat{}, 0); span != time.Minute {
		t.Errorf("a lone command gives up after %v", span)
	}
	if attempts, _ := retryUntilFinal(t, shared, job.Heartbeat{}, time.Hour); attempts != maxFailures {
		t.Errorf("a step that fails after an hour gets %d attempts", attempts)
	}
	var record job.Heartbeat
	countFailure(&record, shared, 3*time.Hour)
	if _, span := retryUntilFinal(t, shared, record, 0); span < 8*time.Minute {
		t.Errorf("one earlier error leaves only %v for an outage", span)
	}
}

func TestMessagesCanBeSentAndRead(t *testing.T) {
	if message := classified(t, job.Refuse("caf\xe9 is missing"), job.Heartbeat{}).Message(); !utf8.ValidString(message) {
		t.Errorf("protobuf cannot encode %q", message)
	}
	if got := classified(t, syscall.ENOMEM, job.Heartbeat{}); !got.NonRetryable() ||
		!strings.HasPrefix(got.Message(), "out of memory") {
		t.Errorf("a failed allocation becomes %v", got)
	}
}
