package activities

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/worker"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

const (
	// maxFailures is how many errors an activity may return before the job fails.
	maxFailures = 5
	// A job under way waits this long for a bucket, or its credentials, to work again.
	// A lone command gives up sooner, since someone is waiting for it and can run it again.
	sharedPatience, privatePatience = 10 * time.Minute, time.Minute
	// outagePause separates the attempts after the first maxFailures.
	outagePause = 10 * time.Second
)

// permanent are the errors of a machine that a retry within seconds would meet again.
// A bucket's 403 is not one of them, since credentials expire and are renewed.
var permanent = []error{
	syscall.EACCES, syscall.EPERM, syscall.EROFS, syscall.ENAMETOOLONG,
	syscall.ENOSPC, syscall.EDQUOT, syscall.EFBIG, syscall.ENOMEM,
}

// workerFault is a refusal that another worker, with other mounts or roots, might not make.
// The step is tried again, and only then does the job fail with kind.
type workerFault struct {
	message, kind string
}

func (w *workerFault) Error() string { return w.message }

// blameWorker turns a refusal to open a job, which was valid when it was planned, into a workerFault.
func (h *Host) blameWorker(err error, kind string) error {
	if !job.IsRefusal(err) {
		return err
	}
	if h.Cluster.Name() == "" {
		return job.Refuse("%v", err) // there is no other worker to try; %v keeps a DataError from deleting work
	}
	hostname, _ := os.Hostname() // the message is of use without one
	return &workerFault{message: fmt.Sprintf("on %s: %v", hostname, err), kind: kind}
}

// possibleOutage is an error of a step that uses a bucket, which is tried again for a while.
type possibleOutage struct {
	error
	patience time.Duration
}

func (p *possibleOutage) Unwrap() error { return p.error }

// allowForOutage marks the error of a step if any of its paths is in a bucket. Steps that
// start a job do not call it, so that wrong credentials are reported at once.
func (h *Host) allowForOutage(err error, paths ...string) error {
	if err == nil || !slices.ContainsFunc(paths, storage.IsURL) {
		return err
	}
	if h.Cluster.Name() == "" {
		return &possibleOutage{err, privatePatience}
	}
	return &possibleOutage{err, sharedPatience}
}

// countFailure adds a failed attempt to a step's record. A long attempt uses only a share
// of the patience, so one error after hours of work leaves time for a later outage.
func countFailure(record *job.Heartbeat, err error, took time.Duration) {
	record.Failures++
	if outage, found := errors.AsType[*possibleOutage](err); found {
		record.Waited += min(took, outage.patience/maxFailures)
		if record.Failures > maxFailures {
			record.Waited += outagePause
		}
	}
}

// classify decides whether Temporal tries again. The server reads only the outermost
// error, so the result carries the whole message and wraps nothing.
func classify(ctx context.Context, err error, record job.Heartbeat) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(context.Cause(ctx), worker.ErrWorkerShutdown):
		return temporal.NewApplicationError("its worker shut down", job.ErrorFailed)
	case ctx.Err() != nil:
		return ctx.Err()
	}
	// A message may quote a file's name, and protobuf cannot encode one that is not UTF-8.
	message := strings.ToValidUTF8(err.Error(), "\uFFFD")
	if errors.Is(err, syscall.ENOMEM) {
		message = "out of memory: " + message + "; " + job.MemoryAdvice
	}
	kind, options := job.ErrorFailed, temporal.ApplicationErrorOptions{NonRetryable: true}
	fault, isWorkerFault := errors.AsType[*workerFault](err)
	outage, mayBeOutage := errors.AsType[*possibleOutage](err)
	switch {
	case errors.As(err, new(*job.UsageError)):
		kind = job.ErrorUsage
	case job.IsRefusal(err):
		kind = job.ErrorRefused
		options.Details = []any{job.RefusalDetails{BadData: errors.As(err, new(*job.DataError))}}
	case slices.ContainsFunc(permanent, func(cause error) bool { return errors.Is(err, cause) }):
	case record.Failures < maxFailures:
		options.NonRetryable = false
	case isWorkerFault:
		kind = fault.kind
	case mayBeOutage && record.Waited < outage.patience:
		options.NonRetryable, options.NextRetryDelay = false, outagePause
	}
	return temporal.NewApplicationErrorWithOptions(message, kind, options)
}
