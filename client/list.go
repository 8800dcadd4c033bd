package client

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	enumspb "go.temporal.io/api/enums/v1"
	workflowpb "go.temporal.io/api/workflow/v1"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/converter"

	"github.com/requant-project/requant/job"
)

// State is how a job stands.
type State string

// The states of a job.
const (
	StateRunning State = "running"
	StatePassed  State = "passed"
	// StateStopped is a job that the validation gate stopped.
	StateStopped   State = "stopped"
	StateFailed    State = "failed"
	StateCancelled State = "cancelled"
)

// Summary is what the server knows of a job without asking a worker.
type Summary struct {
	Ref
	// Kind is the workflow type.
	Kind    string    `json:"kind"`
	State   State     `json:"state"`
	Started time.Time `json:"started"`
	Ended   time.Time `json:"ended,omitzero"`
	// Request is a job.Convert or a job.Validate. It is missing until a worker has accepted one that another client submitted.
	Request json.RawMessage `json:"request,omitempty"`
	Verdict *job.Verdict    `json:"verdict,omitempty"`
}

// Subject returns the job's source, its output or candidate, and the format that it writes.
func (s Summary) Subject() (source, target, to string) {
	var request struct{ Source, Output, Candidate, To string }
	_ = json.Unmarshal(s.Request, &request) // a missing request leaves them empty
	return request.Source, request.Output + request.Candidate, request.To
}

func summarize(info *workflowpb.WorkflowExecutionInfo) Summary {
	summary := Summary{
		Ref:  Ref{ID: info.GetExecution().GetWorkflowId(), Run: info.GetExecution().GetRunId()},
		Kind: info.GetType().GetName(), Started: info.GetStartTime().AsTime(), State: StateFailed,
	}
	if info.GetCloseTime() != nil {
		summary.Ended = info.GetCloseTime().AsTime()
	}
	// Another client's memo may hold anything, which then shows as missing.
	memo := info.GetMemo().GetFields()
	_ = converter.GetDefaultDataConverter().FromPayload(memo[job.MemoRequest], &summary.Request)
	_ = converter.GetDefaultDataConverter().FromPayload(memo[job.MemoVerdict], &summary.Verdict)
	switch info.GetStatus() {
	case enumspb.WORKFLOW_EXECUTION_STATUS_RUNNING, enumspb.WORKFLOW_EXECUTION_STATUS_CONTINUED_AS_NEW:
		summary.State = StateRunning
	case enumspb.WORKFLOW_EXECUTION_STATUS_COMPLETED:
		summary.State = StatePassed
	case enumspb.WORKFLOW_EXECUTION_STATUS_CANCELED, enumspb.WORKFLOW_EXECUTION_STATUS_TERMINATED:
		summary.State = StateCancelled
	default:
		if summary.Verdict != nil {
			summary.State = StateStopped
		}
	}
	return summary
}

// Page is a part of the list of jobs: running ones first, then the most recently ended.
type Page struct {
	Jobs []Summary `json:"jobs"`
	// Next fetches the page after, if there is one.
	Next []byte `json:"next,omitempty"`
}

// List returns up to size jobs, from the Next of the page before.
func (c *Client) List(ctx context.Context, size int, next []byte) (Page, error) {
	query := fmt.Sprintf("WorkflowType IN ('%s', '%s') AND ExecutionStatus != 'ContinuedAsNew'", job.WorkflowConvert, job.WorkflowValidate)
	found, err := c.temporal.ListWorkflow(ctx, &workflowservice.ListWorkflowExecutionsRequest{Query: query, PageSize: int32(size), NextPageToken: next})
	if err != nil {
		return Page{}, fmt.Errorf("listing jobs: %w", err)
	}
	page := Page{Jobs: []Summary{}, Next: found.GetNextPageToken()}
	for _, info := range found.GetExecutions() {
		page.Jobs = append(page.Jobs, summarize(info))
	}
	return page, nil
}

// Worker is a process that polls for work.
type Worker struct {
	Process  string    `json:"process"`
	Devices  []string  `json:"devices"`
	LastPoll time.Time `json:"last_poll"`
}

// pollInterval is the longest that a live worker goes without polling. The server remembers dead ones for longer.
const pollInterval = 75 * time.Second

// Workers lists the workers that have polled lately.
func (c *Client) Workers(ctx context.Context) ([]Worker, error) {
	queue, err := c.temporal.DescribeTaskQueue(ctx, job.Queue, enumspb.TASK_QUEUE_TYPE_WORKFLOW)
	if err != nil {
		return nil, fmt.Errorf("listing workers: %w", err)
	}
	byProcess := map[string]Worker{}
	for _, poller := range queue.GetPollers() {
		process, devices := job.ParseWorkerIdentity(poller.GetIdentity())
		if last := poller.GetLastAccessTime().AsTime(); time.Since(last) < pollInterval {
			byProcess[process] = Worker{Process: process, Devices: devices, LastPoll: last}
		}
	}
	workers := []Worker{}
	for _, process := range slices.Sorted(maps.Keys(byProcess)) {
		workers = append(workers, byProcess[process])
	}
	return workers, nil
}
