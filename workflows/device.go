package workflows

import (
	"errors"
	"time"

	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"

	"github.com/requant-project/requant/job"
)

const (
	// probeTimeout is how long --device auto waits for a GPU worker to answer.
	probeTimeout = 3 * time.Second
	// A job waits shortestWait for a GPU before it asks whether any is left, then twice as long
	// each time, so that days in the queue do not fill the history.
	shortestWait, longestWait = 5 * time.Second, 20 * time.Minute
)

// Placement says where a job's tensor work runs.
type Placement struct {
	// Choice is the request's device.
	Choice string     `json:"choice"`
	CPU    job.Device `json:"cpu"`
	// GPU is nil while the work runs on the CPU queue.
	GPU *job.Device `json:"gpu,omitempty"`
}

func place(ctx workflow.Context, choice string, checks job.Prepared) (Placement, error) {
	placement := Placement{Choice: choice, CPU: checks.CPU}
	if choice == "cpu" || checks.Flops == 0 || choice == job.DefaultDevice && !checks.GPUSeen {
		return placement, nil
	}
	err := placement.probe(ctx)
	return placement, err
}

func (p *Placement) device() *job.Device {
	if p.GPU != nil {
		return p.GPU
	}
	return &p.CPU
}

// probe looks for a GPU worker. With auto it settles for the CPU; otherwise it waits for one.
func (p *Placement) probe(ctx workflow.Context) error {
	options := activityOptions()
	options.TaskQueue = job.GPUProbeQueue
	if p.Choice == job.DefaultDevice {
		options.ScheduleToStartTimeout = probeTimeout
	}
	// Other units read the placement while this one waits for the answer.
	var found *job.Device
	ctx = workflow.WithActivityOptions(ctx, options)
	err := workflow.ExecuteActivity(ctx, job.ActivityDescribeDevice, p.Choice).Get(ctx, &found)
	if err == nil || neverStarted(err) {
		p.GPU = found
		return nil
	}
	return err
}

// call runs an activity on the job's device. onCPU are the options that it gets there.
func (p *Placement) call(ctx workflow.Context, onCPU workflow.ActivityOptions, name string, input, result any) error {
	for wait := shortestWait; ; wait = min(2*wait, longestWait) {
		options := onCPU
		if p.GPU != nil {
			options.TaskQueue = job.GPUQueue
			if p.Choice == job.DefaultDevice {
				options.ScheduleToStartTimeout = wait
			}
		}
		err := workflow.ExecuteActivity(workflow.WithActivityOptions(ctx, options), name, input).Get(ctx, result)
		if !neverStarted(err) {
			return err
		}
		if err := p.probe(ctx); err != nil {
			return err
		}
	}
}

func neverStarted(err error) bool {
	timeout, found := errors.AsType[*temporal.TimeoutError](err)
	return found && timeout.TimeoutType() == enumspb.TIMEOUT_TYPE_SCHEDULE_TO_START
}
