package client

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	commonpb "go.temporal.io/api/common/v1"
	enumspb "go.temporal.io/api/enums/v1"
	failurepb "go.temporal.io/api/failure/v1"
	workflowpb "go.temporal.io/api/workflow/v1"
	"go.temporal.io/api/workflowservice/v1"
	temporalclient "go.temporal.io/sdk/client"
	"go.temporal.io/sdk/converter"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/requant-project/requant/job"
)

func TestProgressCountsFinishedUnitsAndHeartbeats(t *testing.T) {
	quarter, err := converter.GetDefaultDataConverter().ToPayloads(job.Heartbeat{Done: 1, Total: 4})
	if err != nil {
		t.Fatal(err)
	}
	started := &workflowpb.PendingActivityInfo{ActivityId: "unit-2", State: enumspb.PENDING_ACTIVITY_STATE_STARTED,
		HeartbeatDetails: quarter}
	queued := &workflowpb.PendingActivityInfo{
		ActivityId: "unit-3", State: enumspb.PENDING_ACTIVITY_STATE_SCHEDULED,
		ScheduledTime: timestamppb.New(time.Now().Add(-time.Hour)),
		Attempt:       2, LastFailure: &failurepb.Failure{Message: "slow down"},
	}
	look := func(pending ...*workflowpb.PendingActivityInfo) *Snapshot {
		snapshot := &Snapshot{Status: job.Status{Phase: job.PhaseConvert, Units: "kdrr.",
			Sizes: []int64{1, 20, 400, 8000, 10000}}}
		snapshot.addActivities(pending)
		return snapshot
	}
	got := look(started, queued)
	if got.Done != 121 || got.Total != 18421 || got.Units != "kdr.." || got.Waiting != "" ||
		got.Retries[0] != (Retry{"shard 4", 2, "slow down"}) {
		t.Errorf("with one unit running: %+v", got)
	}
	if got := look(queued); !strings.Contains(got.Waiting, "busy") {
		t.Errorf("with none running: %+v", got)
	}
	between := &Snapshot{Status: job.Status{LastUnitAt: time.Now().Add(time.Hour)}}
	if between.addActivities([]*workflowpb.PendingActivityInfo{queued}); between.Waiting != "" {
		t.Errorf("just after a unit has finished: %+v", between)
	}
}

func TestCalibrationProgressGoesByLayers(t *testing.T) {
	for _, c := range []struct {
		calibrated  []bool
		done, total int64
	}{{[]bool{false, false, false, false}, 790, 1000}, {[]bool{false, true, true, true}, WorkOfLayer, 3 * WorkOfLayer}} {
		snapshot := &Snapshot{Status: job.Status{Phase: job.PhaseConvert, Units: "dd..", Sizes: []int64{700, 90, 100, 110},
			Calibrated: c.calibrated}}
		snapshot.addActivities(nil)
		if snapshot.Done != c.done || snapshot.Total != c.total {
			t.Errorf("%v: %d of %d", c.calibrated, snapshot.Done, snapshot.Total)
		}
	}
}

// mute is a server on which one workflow runs, and no worker answers a query.
type mute struct {
	temporalclient.Client
	kind    string
	pending []*workflowpb.PendingActivityInfo
}

func (m mute) DescribeWorkflowExecution(context.Context, string,
	string) (*workflowservice.DescribeWorkflowExecutionResponse, error) {
	info := &workflowpb.WorkflowExecutionInfo{Type: &commonpb.WorkflowType{Name: m.kind},
		Status: enumspb.WORKFLOW_EXECUTION_STATUS_RUNNING}
	return &workflowservice.DescribeWorkflowExecutionResponse{WorkflowExecutionInfo: info, PendingActivities: m.pending}, nil
}

func (mute) QueryWorkflow(context.Context, string, string, string, ...any) (converter.EncodedValue, error) {
	return nil, context.DeadlineExceeded
}

func (mute) DescribeTaskQueue(context.Context, string,
	enumspb.TaskQueueType) (*workflowservice.DescribeTaskQueueResponse, error) {
	return nil, nil
}

func TestWorkerThatIsBusyWithTheJobIsNotCalledMissing(t *testing.T) {
	for state, missing := range map[enumspb.PendingActivityState]bool{enumspb.PENDING_ACTIVITY_STATE_STARTED: false,
		enumspb.PENDING_ACTIVITY_STATE_SCHEDULED: true} {
		server := mute{kind: job.WorkflowConvert, pending: []*workflowpb.PendingActivityInfo{{State: state}}}
		snapshot, err := New(server).Status(t.Context(), Ref{ID: "one"})
		if err != nil || strings.Contains(snapshot.Waiting, "no worker") != missing {
			t.Errorf("with an activity that is %v: %+v, %v", state, snapshot, err)
		}
	}
}

func TestOtherProgramsWorkflowsAreNoJobs(t *testing.T) {
	jobs := New(mute{kind: "Payroll"})
	if _, err := jobs.Status(t.Context(), Ref{ID: "one"}); !errors.Is(err, ErrNotFound) {
		t.Errorf("its status gives %v", err)
	}
	if err := jobs.Cancel(t.Context(), "one"); !errors.Is(err, ErrNotFound) {
		t.Errorf("cancelling it gives %v", err)
	}
}
