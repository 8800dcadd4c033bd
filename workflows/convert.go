package workflows

import (
	"cmp"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"

	"github.com/requant-project/requant/job"
)

// Progress is what one run of Convert hands to the next when its history has grown long.
type Progress struct {
	Planned   job.Planned `json:"planned"`
	Placement Placement   `json:"placement"`
	Files     string      `json:"files"`
	// Units holds the finished units, in order.
	Units  []job.Unit `json:"units"`
	Search Search     `json:"search,omitzero"`
}

type conversion struct {
	Progress
	task  job.Task
	phase job.Phase
	// states holds a letter for each unit.
	states         []byte
	hasStartedUnit bool
	// hasFirstBatch says that the unit that was started last has sent job.SignalFirstBatch.
	hasFirstBatch bool
	lastUnitAt    time.Time
	// backward counts the batches of job.PhaseBackward.
	backward job.Count
}

// Convert converts a checkpoint, and publishes it only if it passes validation. Its input is
// a job.Convert; submitters omit the last argument. A stopped job fails with job.ErrorGate.
func Convert(ctx workflow.Context, input json.RawMessage, carried *Progress) (*job.Result, error) {
	info := workflow.GetInfo(ctx)
	owner := job.Owner{Workflow: info.WorkflowExecution.ID, Run: info.FirstRunID}
	c := &conversion{phase: job.PhasePlan, task: job.Task{Owner: owner}}
	if err := accept(ctx, input, &c.task.Request); err != nil {
		return nil, err
	}
	if err := workflow.SetQueryHandler(ctx, job.QueryStatus, c.status); err != nil {
		return nil, err
	}
	if info.ContinuedExecutionRunID != "" && carried != nil {
		c.Progress = *carried
	}
	workflow.Go(ctx, c.receiveFirstBatches)
	result, err := c.run(ctx)
	if errors.Is(err, errHistoryFull) {
		return nil, workflow.NewContinueAsNewError(ctx, job.WorkflowConvert, input, &c.Progress)
	}
	if c.phase != job.PhasePublish {
		err = preferCancellation(ctx, err)
	}
	published := err == nil && result.Passed
	cancelled := ctx.Err() != nil && temporal.IsCanceledError(err)
	release := job.Release{Task: c.task, Discard: published || cancelled || c.foundBadData(err)}
	if failure := callLocal(ctx, job.ActivityRelease, release, nil); failure != nil {
		workflow.GetLogger(ctx).Warn("The work folder could not be tidied", "error", unwrap(failure))
	}
	if err != nil {
		return nil, unwrap(err)
	}
	c.phase = job.PhaseDone
	return conclude(ctx, result)
}

// foundBadData reports whether a unit met source data that cannot be converted, so that no later run can use
// the finished ones. Before that phase, the work folder may still hold the units of another source.
func (c *conversion) foundBadData(err error) bool {
	cause, found := errors.AsType[*temporal.ApplicationError](err)
	if !found || cause.Type() != job.ErrorRefused || c.phase != job.PhaseConvert {
		return false
	}
	var details job.RefusalDetails
	return cause.Details(&details) == nil && details.BadData
}

func (c *conversion) run(ctx workflow.Context) (*job.Result, error) {
	if c.Files == "" {
		var claimed job.Claimed
		if err := callLocal(ctx, job.ActivityClaim, c.task, &claimed); err != nil || claimed.Finished != nil {
			return claimed.Finished, err
		}
		if err := c.plan(ctx); err != nil {
			return nil, err
		}
	}
	task, err := c.makeCandidate(ctx)
	if err != nil {
		return nil, err
	}
	result, err := c.Placement.judge(ctx, task, &c.phase)
	if err != nil {
		return nil, err
	}
	result.Plan, result.Device = &c.Planned.Summary, c.Placement.device()
	// A revision also reuses the baseline's units, which no earlier run need have made.
	for _, unit := range cmp.Or(c.Search.Baseline, task.Draft).Units {
		if unit.Reused {
			result.ReusedUnits++
		}
	}
	if !result.Passed {
		return result, nil
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	// From here on a cancellation comes too late: half a publication is worse than a whole one.
	c.phase = job.PhasePublish
	unstoppable, _ := workflow.NewDisconnectedContext(ctx)
	return result, call(unstoppable, job.ActivityPublish, task.Draft, nil)
}

// makeCandidate makes the units and runs the forward pass.
// With a target KL, it repeats both for each choice of the search until one meets the target.
func (c *conversion) makeCandidate(ctx workflow.Context) (task job.CheckTask, err error) {
	for {
		c.phase = job.PhaseConvert
		if err := c.makeUnits(ctx); err != nil {
			return task, err
		}
		var missed *job.Miss
		if !c.hasUnsearchedBaseline() {
			task = job.CheckTask{Draft: new(c.wholeDraft()), Checks: c.task.Request.Checks}
			if err := c.assemble(ctx, task.Draft); err != nil {
				return task, err
			}
			if err := c.Placement.compareForward(ctx, &task, c.whyNotRun(), &c.phase); err != nil {
				return task, err
			}
			if missed = c.missOf(task.Forward); missed == nil {
				return task, nil
			}
		}
		if err := c.choose(ctx, missed); err != nil {
			return task, err
		}
	}
}

// assemble comes before validation, so that the gate reads the files that would be published.
func (c *conversion) assemble(ctx workflow.Context, draft *job.Draft) error {
	if !c.Planned.NeedsAssembly || c.Search.OutOfReach || slices.ContainsFunc(c.Units, isFaulty) {
		return nil
	}
	return call(ctx, job.ActivityAssemble, *draft, &draft.Shards)
}

// whyNotRun says why the forward pass is skipped, and returns "" if it should run.
func (c *conversion) whyNotRun() string {
	switch {
	case slices.ContainsFunc(c.Units, isFaulty):
		return "a shard did not match its source"
	case c.Search.OutOfReach:
		return "the target is out of reach"
	}
	return c.Planned.Checks.ForwardSkipped
}

func (c *conversion) plan(ctx workflow.Context) (err error) {
	if err := call(ctx, job.ActivityPlan, c.task, &c.Planned); err != nil {
		return err
	}
	if c.Placement, err = place(ctx, c.task.Request.Device, c.Planned.Checks); err != nil {
		return err
	}
	c.Planned.Summary.Estimate(c.Planned.Checks, *c.Placement.device())
	return call(ctx, job.ActivityCopyFiles, c.draft(), &c.Files)
}

func (c *conversion) draft() job.Draft {
	return job.Draft{Task: c.task, Plan: c.Planned.Digest, Files: c.Files}
}

func (c *conversion) wholeDraft() job.Draft {
	draft := c.draft()
	draft.Units = c.Units
	return draft
}

func (c *conversion) status() (job.Status, error) {
	status := job.Status{
		Phase: c.phase, Units: string(c.states), Backward: c.backward, Chosen: c.Search.Note, LastUnitAt: c.lastUnitAt,
	}
	if c.Placement.Choice != "" {
		status.Plan, status.Device = &c.Planned.Summary, c.Placement.device()
	}
	for _, stage := range c.Planned.Stages {
		status.Sizes = append(status.Sizes, stage.Sizes...)
		status.Calibrated = append(status.Calibrated, slices.Repeat([]bool{stage.OnDevice}, len(stage.Sizes))...)
	}
	return status, nil
}
