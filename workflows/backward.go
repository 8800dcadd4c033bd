package workflows

import (
	"cmp"

	"go.temporal.io/sdk/workflow"

	"github.com/requant-project/requant/job"
)

// backpropagate runs the backward passes that a stage's units read, side by side. Whatever happens, none is still
// running when it returns. They are quick when their results are saved already, so no run carries them over.
func (c *conversion) backpropagate(parent workflow.Context, stage job.Stage) (failure error) {
	c.phase, c.backward = job.PhaseBackward, job.Count{Total: stage.BackwardBatches}
	ctx, cancel := workflow.WithCancel(parent)
	options := activityOptions()
	options.TaskQueue = job.BlockQueue
	running, next := stage.BackwardInFlight, 0
	for range stage.BackwardInFlight {
		workflow.Go(ctx, func(ctx workflow.Context) {
			for next < stage.BackwardBatches && failure == nil {
				task := job.BackwardTask{Draft: c.draft(), Batch: next}
				next++
				if err := c.Placement.call(ctx, options, job.ActivityBackpropagate, task, nil); err != nil {
					failure = cmp.Or(failure, err)
					cancel()
				}
				c.backward.Done++
			}
			running--
		})
	}
	unstoppable, _ := workflow.NewDisconnectedContext(parent)
	_ = workflow.Await(unstoppable, func() bool { return running == 0 }) // it fails only on a cancelled context
	c.phase, c.backward = job.PhaseConvert, job.Count{}
	return failure
}
