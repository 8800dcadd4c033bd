// Package client submits jobs to a Temporal server and follows them. The command line
// and the web UI both go through it; Temporal is the only record of jobs.
package client

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"regexp"
	"time"

	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"
	temporalclient "go.temporal.io/sdk/client"
	"go.temporal.io/sdk/temporal"

	"github.com/requant-project/requant/job"
)

// Client is a view of the jobs in one namespace.
type Client struct {
	// Namespace must name the connection's own for Delete, since the SDK does not tell it. New sets "default".
	Namespace string
	temporal  temporalclient.Client
}

// New wraps a connection, which stays the caller's to close.
func New(connection temporalclient.Client) *Client {
	return &Client{Namespace: temporalclient.DefaultNamespace, temporal: connection}
}

// Ref names a job. Jobs for one output share an ID; Run, if set, picks one of them, and otherwise the latest is meant.
type Ref struct {
	ID  string `json:"id"`
	Run string `json:"run,omitempty"`
}

// ErrNotFound is a job that the server does not know.
var ErrNotFound = errors.New("there is no such job")

// Submit is Convert or Validate, as the request's type says.
func (c *Client) Submit(ctx context.Context, request job.Request) (ref Ref, attached bool, err error) {
	if conversion, isConvert := request.(*job.Convert); isConvert {
		return c.Convert(ctx, *conversion)
	}
	return c.Validate(ctx, *request.(*job.Validate))
}

// Convert submits a conversion, whose paths are as the workers see them.
// If the same request is already running, it attaches to that.
func (c *Client) Convert(ctx context.Context, request job.Convert) (ref Ref, attached bool, err error) {
	if err := request.Normalize(); err != nil {
		return ref, false, err
	}
	if ref, found := c.findRunning(ctx, request); found {
		return ref, true, nil
	}
	return c.start(ctx, job.WorkflowConvert, jobID("convert", request.Output, request.Output), request)
}

// findRunning looks for the same conversion under any id, since other clients choose their own.
// One that it misses is still safe: the claim on the output refuses the second job.
func (c *Client) findRunning(ctx context.Context, request job.Convert) (Ref, bool) {
	query := fmt.Sprintf("WorkflowType = '%s' AND ExecutionStatus = 'Running'", job.WorkflowConvert)
	found, _ := c.temporal.ListWorkflow(ctx, &workflowservice.ListWorkflowExecutionsRequest{Query: query})
	for _, info := range found.GetExecutions() {
		if listed := summarize(info); listed.hasRequest(request) {
			// The list may still show a job that has ended.
			described, err := c.describe(ctx, listed.Ref)
			if err == nil && summarize(described.GetWorkflowExecutionInfo()).State == StateRunning {
				return listed.Ref, true
			}
		}
	}
	return Ref{}, false
}

func (s Summary) hasRequest(request any) bool {
	text, _ := json.Marshal(request) // requests always encode
	return bytes.Equal(s.Request, text)
}

// Validate submits a validation, or attaches to the same one.
func (c *Client) Validate(ctx context.Context, request job.Validate) (ref Ref, attached bool, err error) {
	if err := request.Normalize(); err != nil {
		return ref, false, err
	}
	return c.start(ctx, job.WorkflowValidate, jobID("validate", request.Candidate, request), request)
}

var unsafeInID = regexp.MustCompile(`[^A-Za-z0-9._-]+`)

// jobID is short enough to type, and the same for the same key.
func jobID(kind, location string, key any) string {
	text, _ := json.Marshal(key) // requests always encode
	name, sum := unsafeInID.ReplaceAllString(path.Base(location), "-"), sha256.Sum256(text)
	return fmt.Sprintf("%s-%s-%x", kind, name[:min(len(name), 40)], sum[:4])
}

func (c *Client) start(ctx context.Context, workflow, id string, request any) (Ref, bool, error) {
	run, err := c.temporal.ExecuteWorkflow(ctx, temporalclient.StartWorkflowOptions{
		ID: id, TaskQueue: job.Queue, Memo: map[string]any{job.MemoRequest: request},
		WorkflowExecutionErrorWhenAlreadyStarted: true,
		// A worker that dies holding a workflow task delays the job this long.
		WorkflowTaskTimeout: 5 * time.Second,
		// A worker in this process gets the first task in the reply.
		EnableEagerStart: true,
	}, workflow, request)
	started, isRunning := errors.AsType[*serviceerror.WorkflowExecutionAlreadyStarted](err)
	if !isRunning {
		if err != nil {
			return Ref{}, false, fmt.Errorf("submitting the job: %w", err)
		}
		return Ref{ID: id, Run: run.GetRunID()}, false, nil
	}
	ref := Ref{ID: id, Run: started.RunId}
	described, err := c.describe(ctx, ref)
	if err != nil {
		return ref, false, err
	}
	if !summarize(described.GetWorkflowExecutionInfo()).hasRequest(request) {
		return ref, false, &Failure{Type: job.ErrorRefused, Message: fmt.Sprintf(
			"the output is claimed by job %s, which has other options: wait for it, or run `requant cancel %[1]s`", id)}
	}
	return ref, true, nil
}

// Failure is why a job did not succeed.
type Failure struct {
	// Type is one of package job's error types, or FailureCancelled.
	Type    string `json:"type"`
	Message string `json:"message"`
}

// FailureCancelled is the Type of a job that was cancelled or terminated.
const FailureCancelled = "Cancelled"

func (f *Failure) Error() string { return f.Message }

// Wait returns a job's result once it has ended. A job that failed gives a *Failure and, if the gate stopped it, a
// result too.
func (c *Client) Wait(ctx context.Context, ref Ref) (*job.Result, error) {
	var result *job.Result
	err := c.temporal.GetWorkflow(ctx, ref.ID, ref.Run).Get(ctx, &result)
	// A server that restarts has not lost the job.
	for ctx.Err() == nil && isOutage(err) {
		time.Sleep(250 * time.Millisecond)
		err = c.temporal.GetWorkflow(ctx, ref.ID, ref.Run).Get(ctx, &result)
	}
	ended, hasEnded := errors.AsType[*temporal.WorkflowExecutionError](err)
	if !hasEnded {
		return result, err
	}
	if temporal.IsCanceledError(err) || temporal.IsTerminatedError(err) {
		return nil, &Failure{Type: FailureCancelled, Message: "the job was cancelled"}
	}
	cause, found := errors.AsType[*temporal.ApplicationError](err)
	if !found {
		return nil, &Failure{Type: job.ErrorFailed, Message: ended.Unwrap().Error()}
	}
	if cause.Type() == job.ErrorGate {
		if err := cause.Details(&result); err != nil {
			return nil, err
		}
	}
	return result, &Failure{Type: cause.Type(), Message: cause.Message()}
}

func isOutage(err error) bool {
	return errors.As(err, new(*serviceerror.Unavailable)) || errors.As(err, new(*serviceerror.ResourceExhausted)) ||
		errors.As(err, new(*serviceerror.DeadlineExceeded)) || errors.As(err, new(*serviceerror.Canceled)) ||
		errors.Is(err, context.DeadlineExceeded)
}

// Cancel hasRequest the running job with an id to stop and delete its work. Wait tells when it has.
func (c *Client) Cancel(ctx context.Context, id string) error {
	described, err := c.describe(ctx, Ref{ID: id})
	if err != nil {
		return err
	}
	if state := summarize(described.GetWorkflowExecutionInfo()).State; state != StateRunning {
		return &Failure{
			Type: job.ErrorRefused, Message: fmt.Sprintf("job %s is not running: its state is %s", id, state),
		}
	}
	return c.temporal.CancelWorkflow(ctx, id, "")
}
