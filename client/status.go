package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	enumspb "go.temporal.io/api/enums/v1"
	failurepb "go.temporal.io/api/failure/v1"
	"go.temporal.io/api/serviceerror"
	workflowpb "go.temporal.io/api/workflow/v1"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/converter"

	"github.com/requant-project/requant/job"
)

// idleLimit is how long a job may wait for a worker before its status says that none is there.
const idleLimit = 3 * time.Second

// WorkOfLayer is what a calibrated layer counts for in a Snapshot's Done and Total.
const WorkOfLayer = 1000

// Snapshot is a job as it stands. Its Status is empty if no worker gave one in time.
type Snapshot struct {
	Summary
	job.Status
	// Done and Total measure the current phase: in bytes when downloading or converting, unless
	// the job calibrates. Total is 0 if unknown.
	Done  int64 `json:"done"`
	Total int64 `json:"total"`
	// Waiting says what a job that cannot go on is waiting for.
	Waiting string  `json:"waiting,omitempty"`
	Retries []Retry `json:"retries,omitempty"`
	// IsStepWaiting says that a running step is what waits, and that no worker is missing.
	IsStepWaiting bool `json:"-"`

	Result  *job.Result `json:"result,omitempty"`
	Failure *Failure    `json:"failure,omitempty"`
}

// Retry is a step that is being tried again.
type Retry struct {
	Step    string `json:"step"`
	Attempt int    `json:"attempt"`
	Cause   string `json:"cause"`
}

// describe follows a job to its latest run, since it starts a new one when its history grows long.
func (c *Client) describe(ctx context.Context, ref Ref) (*workflowservice.DescribeWorkflowExecutionResponse, error) {
	described, err := c.temporal.DescribeWorkflowExecution(ctx, ref.ID, ref.Run)
	if ref.Run == "" && errors.As(err, new(*serviceerror.NotFound)) {
		// Once the latest job with an id is deleted, the server finds the earlier ones only by their runs.
		if runs, _ := c.listRuns(ctx, ref.ID); len(runs) > 0 {
			return c.describe(ctx, Ref{ID: ref.ID, Run: runs[0].GetExecution().GetRunId()})
		}
	}
	// Other programs' workflows may share the namespace.
	info := described.GetWorkflowExecutionInfo()
	isOurs := info.GetType().GetName() == job.WorkflowConvert || info.GetType().GetName() == job.WorkflowValidate
	if errors.As(err, new(*serviceerror.NotFound)) || err == nil && !isOurs {
		return nil, fmt.Errorf("%w: %s", ErrNotFound, ref.ID)
	}
	if err != nil || !isContinued(info) {
		return described, err
	}
	const closeEvent = enumspb.HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT
	last, err := c.temporal.GetWorkflowHistory(ctx, ref.ID, ref.Run, false, closeEvent).Next()
	if err != nil {
		return nil, err
	}
	ref.Run = last.GetWorkflowExecutionContinuedAsNewEventAttributes().GetNewExecutionRunId()
	return c.describe(ctx, ref)
}

// Status returns a running job's progress, or an ended one's outcome.
func (c *Client) Status(ctx context.Context, ref Ref) (*Snapshot, error) {
	described, err := c.describe(ctx, ref)
	if err != nil {
		return nil, err
	}
	snapshot := &Snapshot{Summary: summarize(described.GetWorkflowExecutionInfo())}
	if snapshot.State != StateRunning {
		snapshot.Phase = job.PhaseDone
		if snapshot.Result, err = c.Wait(ctx, snapshot.Ref); errors.As(err, &snapshot.Failure) {
			err = nil
		}
		return snapshot, err
	}
	queryCtx, cancel := context.WithTimeout(ctx, idleLimit)
	defer cancel()
	answer, err := c.temporal.QueryWorkflow(queryCtx, snapshot.ID, snapshot.Run, job.QueryStatus)
	if err != nil {
		if !isBeingServed(described) {
			snapshot.Waiting = c.explainSilence(ctx)
		}
		return snapshot, ctx.Err()
	}
	if err := answer.Get(&snapshot.Status); err != nil {
		return nil, err
	}
	snapshot.addActivities(described.GetPendingActivities())
	return snapshot, nil
}

// isBeingServed reports whether a worker holds a task of the job. The server takes a dead one's away within seconds.
func isBeingServed(described *workflowservice.DescribeWorkflowExecutionResponse) bool {
	return described.GetPendingWorkflowTask().GetState() == enumspb.PENDING_WORKFLOW_TASK_STATE_STARTED ||
		slices.ContainsFunc(described.GetPendingActivities(), hasStarted)
}

func (c *Client) explainSilence(ctx context.Context) string {
	if workers, _ := c.Workers(ctx); len(workers) > 0 {
		return fmt.Sprintf(
			"no worker is answering on the task queue %q: those that polled lately are overloaded or gone", job.Queue)
	}
	return fmt.Sprintf("no worker is polling the task queue %q: start one with `requant worker`", job.Queue)
}

func (s *Snapshot) addActivities(pending []*workflowpb.PendingActivityInfo) {
	units, sizes := []byte(s.Units), s.workOfUnits()
	var unitsDone, unitsTotal int64
	for index, state := range units {
		unitsTotal += sizes[index]
		switch state {
		case job.UnitDone, job.UnitReused:
			unitsDone += sizes[index]
		case job.UnitRunning:
			units[index] = job.UnitWaiting // until a worker has really started it
		}
	}
	backwardDone := int64(s.Backward.Done) * WorkOfLayer
	// Between two units, a worker is about to take one that has long been scheduled.
	idle := !slices.ContainsFunc(pending, hasStarted) && time.Since(s.LastUnitAt) > idleLimit
	for _, activity := range pending {
		var beat job.Heartbeat
		// there may be none yet
		_ = converter.GetDefaultDataConverter().FromPayloads(activity.GetHeartbeatDetails(), &beat)
		started, step := hasStarted(activity), activity.GetActivityType().GetName()
		var index int
		_, err := fmt.Sscanf(activity.GetActivityId(), job.UnitActivityID, &index)
		if err == nil && index >= 0 && index < len(units) {
			step = fmt.Sprintf("shard %d", index+1)
			if started && units[index] == job.UnitWaiting {
				units[index] = job.UnitRunning
				unitsDone += int64(float64(sizes[index]) * float64(beat.Done) / float64(max(beat.Total, 1)))
			}
		} else if step == job.ActivityBackpropagate {
			backwardDone += WorkOfLayer * beat.Done / max(beat.Total, 1)
		} else if phaseOf[step] == s.Phase {
			s.Done, s.Total = beat.Done, beat.Total
		}
		if started && beat.Waiting != "" {
			s.Waiting, s.IsStepWaiting = beat.Waiting, true
		}
		if failure := activity.GetLastFailure(); failure != nil {
			s.Retries = append(s.Retries, Retry{
				Step: step, Attempt: int(activity.GetAttempt()), Cause: explain(failure),
			})
		}
		if idle && time.Since(activity.GetScheduledTime().AsTime()) > idleLimit {
			s.noteWait(activity)
		}
	}
	s.Units = string(units)
	switch s.Phase {
	case job.PhaseConvert:
		s.Done, s.Total = unitsDone, unitsTotal
	case job.PhaseBackward:
		s.Done, s.Total = backwardDone, int64(s.Backward.Total)*WorkOfLayer
	}
}

// Calibrates reports whether the job has units that run the model.
func (s *Snapshot) Calibrates() bool { return slices.Contains(s.Calibrated, true) }

// workOfUnits weighs each unit by the time that it takes, which is normally proportional to its bytes. In a job
// that calibrates only the blocks count, or else copying the embeddings could look like half the work.
func (s *Snapshot) workOfUnits() []int64 {
	if !s.Calibrates() {
		return s.Sizes
	}
	work := make([]int64, len(s.Sizes))
	for index, isBlock := range s.Calibrated {
		if isBlock {
			work[index] = WorkOfLayer
		}
	}
	return work
}

func hasStarted(activity *workflowpb.PendingActivityInfo) bool {
	return activity.GetState() != enumspb.PENDING_ACTIVITY_STATE_SCHEDULED
}

var phaseOf = map[string]job.Phase{
	job.ActivityPlan: job.PhasePlan, job.ActivityLocate: job.PhasePlan, job.ActivitySearch: job.PhaseSearch,
	job.ActivityCompareWeights: job.PhaseWeights, job.ActivityCompareForward: job.PhaseForward,
	job.ActivityCheckGradient: job.PhaseGradient,
}

func (s *Snapshot) noteWait(activity *workflowpb.PendingActivityInfo) {
	switch activity.GetActivityOptions().GetTaskQueue().GetName() {
	case job.GPUProbeQueue:
		s.Waiting = fmt.Sprintf("no GPU worker is polling the task queue %q: "+
			"start `requant worker` on a GPU host, or use --device auto", job.GPUQueue)
	case job.GPUQueue:
		s.Waiting = "the GPU workers are busy or gone"
	default:
		s.Waiting = "the workers are busy with other jobs"
	}
}

func explain(failure *failurepb.Failure) string {
	if failure.GetTimeoutFailureInfo() != nil {
		return "its worker stopped answering"
	}
	return failure.GetMessage()
}
