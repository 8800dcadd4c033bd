package workflows

import (
	"encoding/json"

	"go.temporal.io/sdk/workflow"

	"github.com/requant-project/requant/job"
)

// Validate judges a checkpoint against its source. Its input is a job.Validate.
// A candidate that does not pass fails the workflow with job.ErrorGate.
func Validate(ctx workflow.Context, input json.RawMessage) (*job.Result, error) {
	var request job.Validate
	if err := accept(ctx, input, &request); err != nil {
		return nil, err
	}
	status := job.Status{Phase: job.PhasePlan}
	if err := workflow.SetQueryHandler(ctx, job.QueryStatus, func() (job.Status, error) { return status, nil }); err != nil {
		return nil, err
	}
	result, err := compare(ctx, request, &status)
	if err != nil {
		return nil, plain(stoppedBy(ctx, err))
	}
	status.Phase = job.PhaseDone
	return conclude(ctx, result)
}

func compare(ctx workflow.Context, request job.Validate, status *job.Status) (*job.Result, error) {
	trial := job.Trial{Checks: request.Checks}
	if err := call(ctx, job.ActivityLocate, request, &trial.Pair); err != nil {
		return nil, err
	}
	placement, err := place(ctx, request.Device, trial.Pair.Checks)
	if err != nil {
		return nil, err
	}
	status.Phase, status.Device = job.PhaseWeights, placement.device()
	if err := call(ctx, job.ActivityCompareWeights, trial, &trial.Weights); err != nil {
		return nil, err
	}
	if err := compareForward(ctx, &trial, trial.Pair.Checks.ForwardSkipped, &placement, &status.Phase); err != nil {
		return nil, err
	}
	return judge(ctx, trial, &placement, &status.Phase)
}

// compareForward adds the forward pass to a trial, unless skipped gives a reason not to run the model.
func compareForward(ctx workflow.Context, trial *job.Trial, skipped string, placement *Placement, phase *job.Phase) error {
	trial.Run = workflow.GetInfo(ctx).FirstRunID
	if skipped != "" {
		trial.Forward.Skipped, trial.Gradient.Skipped = skipped, skipped
		return nil
	}
	*phase = job.PhaseForward
	err := placement.call(ctx, job.ActivityCompareForward, *trial, &trial.Forward)
	if trial.Forward.Figures == nil {
		trial.Gradient.Skipped = "the forward pass did not finish"
	}
	return err
}

// judge follows compareForward with the gradient check, and gets the verdict.
func judge(ctx workflow.Context, trial job.Trial, placement *Placement, phase *job.Phase) (result *job.Result, err error) {
	if trial.Gradient.Skipped == "" {
		*phase = job.PhaseGradient
		if err := placement.call(ctx, job.ActivityCheckGradient, trial, &trial.Gradient); err != nil {
			return nil, err
		}
	}
	err = call(ctx, job.ActivityJudge, trial, &result)
	return result, err
}
