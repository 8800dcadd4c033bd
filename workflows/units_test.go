package workflows

import (
	"context"
	"encoding/json"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/mock"
	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/converter"

	"github.com/requant-project/requant/job"
)

// startsOf runs five units that take ten minutes each, and returns the minute in which each one started.
// A unit sends its signal after one minute, if it sends any.
func startsOf(t *testing.T, stage string, signals bool) (minutes []int) {
	t.Helper()
	planned := json.RawMessage(`{"checks": {"cpu": {"flops_per_second": 1}}, "stages": [
		{"activity": "CalibrateBlock", "sizes": [1, 1, 1, 1, 1], ` + stage + `}]}`)
	env := newEnvironment()
	for name, result := range map[string]any{
		job.ActivityClaim: job.Claimed{}, job.ActivityPlan: planned, job.ActivityCopyFiles: "files",
		job.ActivityCalibrateBlock: nil, job.ActivityCompareForward: job.Finding{}, job.ActivityPublish: nil,
		job.ActivityJudge: job.Result{Verdict: job.Verdict{Passed: true}}, job.ActivityRelease: nil,
	} {
		env.RegisterActivityWithOptions(func(any) (any, error) { return result, nil }, activity.RegisterOptions{Name: name})
	}
	begin := env.Now()
	env.OnActivity(job.ActivityCalibrateBlock, mock.Anything).Return(job.Unit{}, nil).After(10 * time.Minute)
	env.SetOnActivityStartedListener(func(info *activity.Info, _ context.Context, _ converter.EncodedValues) {
		if info.ActivityType.Name != job.ActivityCalibrateBlock {
			return
		}
		index := len(minutes)
		minutes = append(minutes, int(env.Now().Sub(begin).Minutes()))
		if signals {
			env.RegisterDelayedCallback(func() { env.SignalWorkflow(job.SignalFirstBatch, index) }, time.Minute)
		}
	})
	env.ExecuteWorkflow(job.WorkflowConvert, json.RawMessage(`{"source": "a", "output": "b", "to": "awq"}`), (*Progress)(nil))
	if err := env.GetWorkflowError(); err != nil {
		t.Fatal(err)
	}
	return minutes
}

func TestUnitsWaitForWhatTheirStageSays(t *testing.T) {
	const overlapped = `"waits_for": "previous_first_batch", "max_in_flight": 3`
	for name, c := range map[string]struct {
		stage   string
		signals bool
		want    []int
	}{
		"nothing":                 {`"on_device": true`, false, []int{0, 0, 0, 0, 0}},
		"the previous unit":       {`"waits_for": "previous_unit"`, true, []int{0, 10, 20, 30, 40}},
		"a stored chain":          {`"sequential": true`, true, []int{0, 10, 20, 30, 40}},
		"a first batch, and room": {overlapped, true, []int{0, 1, 2, 10, 11}},
		"a signal that is lost":   {overlapped, false, []int{0, 10, 20, 30, 40}},
	} {
		if got := startsOf(t, c.stage, c.signals); !slices.Equal(got, c.want) {
			t.Errorf("%s: the units started in minutes %v, not %v", name, got, c.want)
		}
	}
}
