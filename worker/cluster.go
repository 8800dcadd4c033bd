package worker

import (
	"context"
	"errors"

	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/sdk/activity"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/publish"
)

// cluster tells activities about the server that their worker polls.
type cluster struct {
	*Connection
	private bool
	hasGPUs bool
}

func (c cluster) Name() string {
	if c.private {
		return ""
	}
	return c.Address + "/" + c.Namespace
}

// Running reports whether the job that holds a claim is running. A job on another cluster is assumed to be.
func (c cluster) Running(ctx context.Context, claim publish.Claim) (bool, error) {
	latest, err := c.DescribeWorkflowExecution(ctx, claim.Owner.Workflow, "")
	if err == nil && latest.GetWorkflowExecutionInfo().GetFirstRunId() == claim.Owner.Run {
		return latest.GetWorkflowExecutionInfo().GetStatus() == enumspb.WORKFLOW_EXECUTION_STATUS_RUNNING, nil
	}
	if err == nil {
		// A later job has the id. If the claim's run is known here too, it has ended.
		_, err = c.DescribeWorkflowExecution(ctx, claim.Owner.Workflow, claim.Owner.Run)
	}
	if errors.As(err, new(*serviceerror.NotFound)) {
		return claim.Server != c.Name(), nil
	}
	return false, err
}

func (c cluster) Signal(ctx context.Context, name string, value any) error {
	execution := activity.GetInfo(ctx).WorkflowExecution
	return c.SignalWorkflow(ctx, execution.ID, execution.RunID, name, value)
}

func (c cluster) GPUSeen(ctx context.Context) bool {
	if c.private || c.hasGPUs {
		return c.hasGPUs
	}
	queue, err := c.DescribeTaskQueue(ctx, job.GPUProbeQueue, enumspb.TASK_QUEUE_TYPE_ACTIVITY)
	return err != nil || len(queue.GetPollers()) > 0
}
