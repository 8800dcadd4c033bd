package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/api/serviceerror"
	workflowpb "go.temporal.io/api/workflow/v1"
	"go.temporal.io/api/workflowservice/v1"

	"github.com/requant-project/requant/job"
)

// listLag is how long Delete waits for the server's list, which follows the jobs with a delay.
const listLag = 5 * time.Second

type execution = *workflowpb.WorkflowExecutionInfo

// Delete removes the record of the job that ref names or, without a Run, of every job with its ID.
// It refuses if one of them is running, and touches no file. It returns how many jobs it deleted.
func (c *Client) Delete(ctx context.Context, ref Ref) (int, error) {
	described, err := c.describe(ctx, ref)
	if err != nil {
		return 0, err
	}
	last := described.GetWorkflowExecutionInfo()
	if isRunning(last) {
		return 0, refuseRunning(ref.ID)
	}
	listed, err := c.awaitList(ctx, ref.ID, func(listed []execution) bool {
		return slices.ContainsFunc(listed, func(run execution) bool { return sameRun(run, last) && !isRunning(run) })
	})
	if err != nil {
		return 0, err
	}
	runs, err := c.runsToDelete(ctx, ref, last, listed)
	if err != nil {
		return 0, err
	}
	count := 0
	for _, run := range runs {
		_, err := c.temporal.WorkflowService().DeleteWorkflowExecution(ctx,
			&workflowservice.DeleteWorkflowExecutionRequest{
				Namespace: c.Namespace, WorkflowExecution: run.GetExecution(),
			})
		if err != nil && !errors.As(err, new(*serviceerror.NotFound)) {
			return count, fmt.Errorf("deleting job %s: %w", ref.ID, err)
		}
		if !isContinued(run) {
			count++
		}
	}
	_, err = c.awaitList(ctx, ref.ID, func(listed []execution) bool {
		return !slices.ContainsFunc(listed, func(run execution) bool { return sameRun(run, last) })
	})
	return count, err
}

// runsToDelete ends with last, so that a deletion that was cut short can be repeated.
// A job whose history grew long has several runs, which share their first run's id.
func (c *Client) runsToDelete(
	ctx context.Context, ref Ref, last execution, listed []execution,
) (runs []execution, err error) {
	for _, run := range listed {
		if sameRun(run, last) || ref.Run != "" && !isContinued(run) {
			continue
		}
		described, err := c.temporal.DescribeWorkflowExecution(ctx, ref.ID, run.GetExecution().GetRunId())
		if errors.As(err, new(*serviceerror.NotFound)) {
			continue
		}
		if err != nil {
			return nil, err
		}
		current := described.GetWorkflowExecutionInfo()
		if isRunning(current) {
			return nil, refuseRunning(ref.ID)
		}
		if ref.Run == "" || current.GetFirstRunId() == last.GetFirstRunId() {
			runs = append(runs, current)
		}
	}
	return append(runs, last), nil
}

func refuseRunning(id string) error {
	message := fmt.Sprintf("job %s is running: wait for it, or run `requant cancel %[1]s` first", id)
	return &Failure{Type: job.ErrorRefused, Message: message}
}

func isRunning(run execution) bool {
	return run.GetStatus() == enumspb.WORKFLOW_EXECUTION_STATUS_RUNNING
}

func isContinued(run execution) bool {
	return run.GetStatus() == enumspb.WORKFLOW_EXECUTION_STATUS_CONTINUED_AS_NEW
}

func sameRun(a, b execution) bool { return a.GetExecution().GetRunId() == b.GetExecution().GetRunId() }

// awaitList returns the runs with an id once they are as wanted, or after listLag.
func (c *Client) awaitList(ctx context.Context, id string, wanted func([]execution) bool) ([]execution, error) {
	for start := time.Now(); ; time.Sleep(100 * time.Millisecond) {
		listed, err := c.listRuns(ctx, id)
		if err != nil || wanted(listed) || time.Since(start) > listLag {
			return listed, err
		}
	}
}

var escapeQuery = strings.NewReplacer(`\`, `\\`, `'`, `\'`).Replace

// listRuns returns the runs of all jobs with an id, the latest first.
func (c *Client) listRuns(ctx context.Context, id string) (runs []execution, err error) {
	request := &workflowservice.ListWorkflowExecutionsRequest{
		Query: fmt.Sprintf("%s AND WorkflowId = '%s'", allJobs, escapeQuery(id)),
	}
	for {
		page, err := c.temporal.ListWorkflow(ctx, request)
		if err != nil {
			return nil, fmt.Errorf("listing jobs: %w", err)
		}
		runs = append(runs, page.GetExecutions()...)
		request.NextPageToken = page.GetNextPageToken()
		if len(request.NextPageToken) == 0 {
			return runs, nil
		}
	}
}
