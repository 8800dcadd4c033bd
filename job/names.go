package job

import "strings"

// The workflow types, and the query that both answer with a Status.
const (
	WorkflowConvert  = "Convert"
	WorkflowValidate = "Validate"
	QueryStatus      = "status"
)

// SignalFirstBatch tells a conversion that a unit has saved the first batch of its hidden states. It carries the index.
const SignalFirstBatch = "first-batch"

// The task queues.
const (
	// Queue carries the workflows and most activities that run on a CPU.
	Queue = "requant"
	// BlockQueue carries the calibrated blocks that run on a CPU. A worker takes one at a time, since a
	// block uses every core, and so leaves the next to an idle worker.
	BlockQueue = "requant-blocks"
	// GPUQueue carries tensor work for GPUs. A worker takes one task per GPU.
	GPUQueue = "requant-gpu"
	// GPUProbeQueue is polled by GPU workers even while their GPUs are busy,
	// which tells a busy GPU from a missing one.
	GPUProbeQueue = "requant-gpu-probe"
)

// The keys of a workflow's memo, from which jobs are listed without asking a worker.
const (
	MemoRequest = "request"
	MemoVerdict = "verdict"
)

// UnitActivityID is the format of the id of the activity that makes a unit, given its index.
const UnitActivityID = "unit-%d"

// The activities.
const (
	ActivityClaim          = "Claim"
	ActivityPlan           = "Plan"
	ActivityLocate         = "Locate"
	ActivityDescribeDevice = "DescribeDevice"
	ActivityCopyFiles      = "CopyFiles"
	ActivityConvertShard   = "ConvertShard"
	ActivityBackpropagate  = "Backpropagate"
	ActivityCalibrateBlock = "CalibrateBlock"
	ActivityAssemble       = "Assemble"
	ActivitySearch         = "Search"
	ActivityCompareWeights = "CompareWeights"
	ActivityCompareForward = "CompareForward"
	ActivityCheckGradient  = "CheckGradient"
	ActivityJudge          = "Judge"
	ActivityPublish        = "Publish"
	ActivityRelease        = "Release"
)

const devicesSeparator = " | "

// WorkerIdentity is the name under which a worker polls. It carries the worker's devices,
// since Temporal keeps nothing else about a poller.
func WorkerIdentity(process string, devices []string) string {
	return strings.Join(append([]string{process}, devices...), devicesSeparator)
}

// ParseWorkerIdentity undoes WorkerIdentity.
func ParseWorkerIdentity(identity string) (process string, devices []string) {
	parts := strings.Split(identity, devicesSeparator)
	return parts[0], parts[1:]
}
