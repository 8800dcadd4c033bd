package client

import (
	"strings"
	"testing"
	"time"

	enumspb "go.temporal.io/api/enums/v1"
	failurepb "go.temporal.io/api/failure/v1"
	workflowpb "go.temporal.io/api/workflow/v1"
	"go.temporal.io/sdk/converter"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/requant-project/requant/job"
)

func TestProgressCountsFinishedUnitsAndHeartbeats(t *testing.T) {
	quarter, err := converter.GetDefaultDataConverter().ToPayloads(job.Heartbeat{Done: 1, Total: 4})
	if err != nil {
		t.Fatal(err)
	}
	started := &workflowpb.PendingActivityInfo{ActivityId: "unit-2", State: enumspb.PENDING_ACTIVITY_STATE_STARTED, HeartbeatDetails: quarter}
	queued := &workflowpb.PendingActivityInfo{
		ActivityId: "unit-3", State: enumspb.PENDING_ACTIVITY_STATE_SCHEDULED, ScheduledTime: timestamppb.New(time.Now().Add(-time.Hour)),
		Attempt: 2, LastFailure: &failurepb.Failure{Message: "slow down"},
	}
	look := func(pending ...*workflowpb.PendingActivityInfo) *Snapshot {
		snapshot := &Snapshot{Status: job.Status{Phase: job.PhaseConvert, Units: "kdrr.", Sizes: []int64{1, 20, 400, 8000, 10000}}}
		snapshot.addActivities(pending)
		return snapshot
	}
	got := look(started, queued)
	if got.Done != 121 || got.Total != 18421 || got.Units != "kdr.." || got.Waiting != "" || got.Retries[0] != (Retry{"shard 4", 2, "slow down"}) {
		t.Errorf("with one unit running: %+v", got)
	}
	if got := look(queued); !strings.Contains(got.Waiting, "busy") {
		t.Errorf("with none running: %+v", got)
	}
}

func TestCalibrationProgressGoesByLayers(t *testing.T) {
	for to, want := range map[string]int64{job.ToAWQ: 250, job.ToNF4: 700} {
		plan := &job.Overview{To: to, OutputBytes: 1000}
		snapshot := &Snapshot{Status: job.Status{Phase: job.PhaseConvert, Plan: plan, Units: "d...", Sizes: []int64{700, 100, 100, 100}}}
		if snapshot.addActivities(nil); snapshot.Done != want || snapshot.Total != 1000 {
			t.Errorf("%s: %d of %d", to, snapshot.Done, snapshot.Total)
		}
	}
}
