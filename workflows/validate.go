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
	query := func() (job.Status, error) { return status, nil }
	if err := workflow.SetQueryHandler(ctx, job.QueryStatus, query); err != nil {
		return nil, err
	}
	result, err := compare(ctx, request, &status)
	if err != nil {
		return nil, unwrap(preferCancellation(ctx, err))
	}
	status.Phase = job.PhaseDone
	return conclude(ctx, result)
}

func compare(ctx workflow.Context, request job.Validate, status *job.Status) (*job.Result, error) {
	task := job.CheckTask{Checks: request.Checks}
	if err := call(ctx, job.ActivityLocate, request, &task.Pair); err != nil {
		return nil, err
	}
	placement, err := place(ctx, request.Device, task.Pair.Checks)
	if err != nil {
		return nil, err
	}
	status.Phase, status.Device = job.PhaseWeights, placement.device()
	if err := call(ctx, job.ActivityCompareWeights, task, &task.Weights); err != nil {
		return nil, err
	}
	if err := placement.compareForward(ctx, &task, task.Pair.Checks.ForwardSkipped, &status.Phase); err != nil {
		return nil, err
	}
	return placement.judge(ctx, task, &status.Phase)
}

// compareForward adds the forward pass to a task, unless skipped gives a reason not to run the model.
func (p *Placement) compareForward(ctx workflow.Context, task *job.CheckTask, skipped string, phase *job.Phase) error {
	task.Run = workflow.GetInfo(ctx).FirstRunID
	if skipped != "" {
		task.Forward.Skipped, task.Gradient.Skipped = skipped, skipped
		return nil
	}
	*phase = job.PhaseForward
	err := p.call(ctx, activityOptions(), job.ActivityCompareForward, *task, &task.Forward)
	if task.Forward.Figures == nil {
		task.Gradient.Skipped = "the forward pass did not finish"
	}
	return err
}

// judge follows compareForward with the gradient check, and gets the verdict.
func (p *Placement) judge(ctx workflow.Context, task job.CheckTask, phase *job.Phase) (result *job.Result, err error) {
	if task.Gradient.Skipped == "" {
		*phase = job.PhaseGradient
		if err := p.call(ctx, activityOptions(), job.ActivityCheckGradient, task, &task.Gradient); err != nil {
			return nil, err
		}
	}
	task.DeviceHint = p.device().Hint
	err = call(ctx, job.ActivityJudge, task, &result)
	return result, err
}
