package client

import (
	"encoding/json"
	"time"

	enumspb "go.temporal.io/api/enums/v1"
	workflowpb "go.temporal.io/api/workflow/v1"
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
	// Request is a job.Convert or a job.Validate. It is missing until a worker has accepted one that another client
	// submitted.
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
