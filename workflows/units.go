package workflows

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"go.temporal.io/sdk/workflow"

	"github.com/requant-project/requant/job"
)

// window bounds the units that wait or run at once, and so the workers that one job can keep busy.
const window = 64

var errHistoryFull = errors.New("the history is long enough to start a new one")

// makeUnits goes through the stages. It stops early at a unit that does not match its source.
func (c *conversion) makeUnits(ctx workflow.Context) error {
	for _, stage := range c.Planned.Stages {
		c.states = append(c.states, slices.Repeat([]byte{job.UnitWaiting}, len(stage.Sizes))...)
	}
	for index := range c.Units {
		c.markFinished(index)
	}
	end := 0
	for _, stage := range c.Planned.Stages {
		end += len(stage.Sizes)
		if stage.BackwardBatches > 0 && len(c.Units) < end {
			if err := c.backpropagate(ctx, stage); err != nil {
				return err
			}
		}
		if err := c.runStage(ctx, stage, end); err != nil || slices.ContainsFunc(c.Units, isFaulty) {
			return err
		}
	}
	return nil
}

// runStage makes the units from the first that is missing up to end. Whatever happens,
// none is still running when it returns.
func (c *conversion) runStage(parent workflow.Context, stage job.Stage, end int) error {
	ctx, cancel := workflow.WithCancel(parent)
	var running int
	var failure error
	stopped := false
	unstoppable, _ := workflow.NewDisconnectedContext(parent)
	for len(c.Units) < end {
		// Await fails only on a cancelled context.
		_ = workflow.Await(unstoppable, func() bool { return running == 0 || c.canStartBeside(running, stage) })
		// Every run makes at least one unit, however soon the server suggests another.
		if stopped || c.hasStartedUnit && workflow.GetInfo(ctx).GetContinueAsNewSuggested() {
			break
		}
		c.hasStartedUnit, c.hasFirstBatch = true, false
		index := len(c.Units)
		c.Units = append(c.Units, job.Unit{})
		c.states[index] = job.UnitRunning
		running++
		workflow.Go(ctx, func(ctx workflow.Context) {
			err := c.makeUnit(ctx, stage, index)
			if !stopped && (err != nil || isFaulty(c.Units[index])) {
				failure, stopped = err, true
				cancel()
			}
			running--
		})
	}
	_ = workflow.Await(unstoppable, func() bool { return running == 0 })
	switch {
	case parent.Err() != nil:
		return parent.Err()
	case !stopped && len(c.Units) < end:
		return errHistoryFull
	}
	return failure
}

// canStartBeside reports whether a stage's next unit can start while some of its units are running.
func (c *conversion) canStartBeside(running int, stage job.Stage) bool {
	next := len(c.Units)
	switch stage.WaitsFor {
	case job.PreviousUnit:
		return false
	case job.PreviousFirstBatch:
		return (c.hasFirstBatch || c.isFinished(next-1)) && c.overlapOf(next) < stage.MaxInFlight
	}
	return running < window
}

// receiveFirstBatches ignores the signal of a retried unit, since the unit after that has started already.
func (c *conversion) receiveFirstBatches(ctx workflow.Context) {
	signals := workflow.GetSignalChannel(ctx, job.SignalFirstBatch)
	for {
		var index int
		signals.Receive(ctx, &index)
		if index == len(c.Units)-1 {
			c.hasFirstBatch = true
		}
	}
}

func (c *conversion) isFinished(index int) bool {
	return c.states[index] == job.UnitDone || c.states[index] == job.UnitReused
}

// overlapOf is the distance from an unfinished unit back to the first unfinished one.
func (c *conversion) overlapOf(index int) int {
	return index - bytes.IndexAny(c.states, string(job.UnitWaiting)+string(job.UnitRunning))
}

func (c *conversion) makeUnit(ctx workflow.Context, stage job.Stage, index int) error {
	task := job.UnitTask{Draft: c.draft(), Index: index}
	if stage.WaitsFor != "" && index > 0 {
		task.Overlap = c.overlapOf(index)
		if c.isFinished(index - 1) {
			task.Previous = new(c.Units[index-1])
		}
	}
	placement, options := &Placement{}, activityOptions()
	options.ActivityID = fmt.Sprintf(job.UnitActivityID, index)
	if stage.OnDevice {
		placement, options.TaskQueue = &c.Placement, job.BlockQueue
	}
	var unit job.Unit
	if err := placement.call(ctx, options, stage.Activity, task, &unit); err != nil {
		c.states[index] = job.UnitWaiting
		return err
	}
	c.Units[index], c.lastUnitAt = unit, workflow.Now(ctx)
	c.markFinished(index)
	return nil
}

func (c *conversion) markFinished(index int) {
	c.states[index] = job.UnitDone
	if c.Units[index].Reused {
		c.states[index] = job.UnitReused
	}
}

func isFaulty(unit job.Unit) bool { return unit.Fault != "" }
