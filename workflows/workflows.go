// Package workflows orchestrates jobs. Its code is deterministic: it touches no file, and
// knows activities only by the names and types in package job. A change to the order of
// its commands breaks running jobs unless workflow.GetVersion guards it; the histories in
// testdata catch that.
package workflows

import (
	"encoding/json"
	"errors"
	"strings"
	"time"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"

	"github.com/requant-project/requant/job"
)

// Register adds both workflows to a worker or a replayer.
func Register(registry worker.WorkflowRegistry) {
	registry.RegisterWorkflowWithOptions(Convert, workflow.RegisterOptions{Name: job.WorkflowConvert})
	registry.RegisterWorkflowWithOptions(Validate, workflow.RegisterOptions{Name: job.WorkflowValidate})
}

// HeartbeatTimeout is how long a dead worker holds up a job, and so bounds the outage of the server that
// a running activity survives. A worker may replace it for the workflows that it runs.
const HeartbeatTimeout = 30 * time.Second

// retries has room for many lost workers. Activities count real errors themselves, and give up much sooner.
var retries = &temporal.RetryPolicy{
	InitialInterval: 250 * time.Millisecond, MaximumInterval: 5 * time.Second, MaximumAttempts: 200,
}

func activityOptions() workflow.ActivityOptions {
	return workflow.ActivityOptions{
		StartToCloseTimeout: 7 * 24 * time.Hour,
		HeartbeatTimeout:    HeartbeatTimeout,
		RetryPolicy:         retries,
		// Cleaning up must not race a live writer.
		WaitForCancellation: true,
		// An eager activity would go to the worker that runs the workflow, however idle the others are.
		DisableEagerExecution: true,
	}
}

func call(ctx workflow.Context, activity string, input, result any) error {
	ctx = workflow.WithActivityOptions(ctx, activityOptions())
	return workflow.ExecuteActivity(ctx, activity, input).Get(ctx, result)
}

// callLocal runs a short activity to its end, even in a job that has been cancelled.
func callLocal(ctx workflow.Context, activity string, input, result any) error {
	ctx, _ = workflow.NewDisconnectedContext(ctx)
	options := workflow.LocalActivityOptions{StartToCloseTimeout: time.Hour, RetryPolicy: retries}
	ctx = workflow.WithLocalActivityOptions(ctx, options)
	return workflow.ExecuteLocalActivity(ctx, activity, input).Get(ctx, result)
}

// accept reads a request, however it was submitted, and notes it in the memo.
func accept(ctx workflow.Context, input json.RawMessage, request interface{ Normalize() error }) error {
	err := job.Decode(input, request)
	if err == nil {
		err = request.Normalize()
	}
	if err != nil {
		return temporal.NewNonRetryableApplicationError(err.Error(), job.ErrorUsage, nil)
	}
	return workflow.UpsertMemo(ctx, map[string]any{job.MemoRequest: request})
}

// conclude ends a workflow with its verdict.
func conclude(ctx workflow.Context, result *job.Result) (*job.Result, error) {
	if err := workflow.UpsertMemo(ctx, map[string]any{job.MemoVerdict: result.Verdict}); err != nil {
		return nil, err
	}
	if !result.Passed {
		message := strings.Join(result.Failures, "; ")
		return nil, temporal.NewNonRetryableApplicationError(message, job.ErrorGate, nil, result)
	}
	return result, nil
}

// preferCancellation reports a cancelled job as such. Its step may have ended otherwise, as when its worker was dead.
func preferCancellation(ctx workflow.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}

// unwrap strips the activity's wrapping from an error, so that its type and message are the workflow's own.
func unwrap(err error) error {
	if cause, found := errors.AsType[*temporal.ApplicationError](err); found {
		return cause
	}
	return err
}
