package workflows

import (
	"encoding/json"
	"errors"
	"log/slog"
	"testing"

	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/log"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/testsuite"

	"github.com/requant-project/requant/job"
)

func newEnvironment() *testsuite.TestWorkflowEnvironment {
	var suite testsuite.WorkflowTestSuite
	suite.SetLogger(log.NewStructuredLogger(slog.New(slog.DiscardHandler)))
	env := suite.NewTestWorkflowEnvironment()
	Register(env)
	return env
}

// discardsAfter runs a conversion in which one activity fails, and reports whether it then deletes its work.
func discardsAfter(t *testing.T, failing string, failure error) bool {
	t.Helper()
	env := newEnvironment()
	planned := job.Planned{
		Stages: []job.Stage{{Activity: job.ActivityConvertShard, Sizes: []int64{1}}},
		Checks: job.Prepared{CPU: job.Device{FlopsPerSecond: 1}},
	}
	for name, result := range map[string]any{
		job.ActivityClaim: job.Claimed{}, job.ActivityPlan: planned, job.ActivityCopyFiles: "files",
		job.ActivityConvertShard: job.Unit{}, job.ActivityCompareForward: job.Finding{},
	} {
		env.RegisterActivityWithOptions(func(any) (any, error) {
			if name == failing {
				return nil, failure
			}
			return result, nil
		}, activity.RegisterOptions{Name: name})
	}
	var released *job.Release
	env.RegisterActivityWithOptions(func(release job.Release) error {
		released = &release
		return nil
	}, activity.RegisterOptions{Name: job.ActivityRelease})
	env.ExecuteWorkflow(job.WorkflowConvert, json.RawMessage(`{"source": "a", "output": "b", "to": "nf4"}`), (*Progress)(nil))
	cause, _ := errors.AsType[*temporal.ApplicationError](env.GetWorkflowError())
	if released == nil || cause == nil || cause.Message() != "planted" {
		t.Fatalf("the job ended with %v, and released %v", env.GetWorkflowError(), released)
	}
	return released.Discard
}

func TestOnlyBadSourceDataDeletesFinishedWork(t *testing.T) {
	fault := func(kind string, details ...any) error {
		return temporal.NewNonRetryableApplicationError("planted", kind, nil, details...)
	}
	badData := fault(job.ErrorRefused, job.RefusalDetails{BadData: true})
	for name, c := range map[string]struct {
		activity string
		failure  error
		want     bool
	}{
		"bad data in a shard":          {job.ActivityConvertShard, badData, true},
		"another refusal":              {job.ActivityConvertShard, fault(job.ErrorRefused, job.RefusalDetails{}), false},
		"a refusal without details":    {job.ActivityConvertShard, fault(job.ErrorRefused), false},
		"a fault of the machine":       {job.ActivityConvertShard, fault(job.ErrorFailed), false},
		"bad data before any unit":     {job.ActivityPlan, badData, false},
		"bad data in the forward pass": {job.ActivityCompareForward, badData, false},
	} {
		if got := discardsAfter(t, c.activity, c.failure); got != c.want {
			t.Errorf("%s: discard is %t", name, got)
		}
	}
}
