package job

import "time"

// Phase is what a job is doing.
type Phase string

// The phases, in order. After PhaseBackward a job goes back to PhaseConvert for the calibrated blocks, and after
// PhaseSearch for what the search has changed.
const (
	PhasePlan     Phase = "plan"
	PhaseConvert  Phase = "convert"
	PhaseBackward Phase = "backward"
	PhaseSearch   Phase = "search"
	PhaseWeights  Phase = "weights"
	PhaseForward  Phase = "forward"
	PhaseGradient Phase = "gradient"
	PhasePublish  Phase = "publish"
	PhaseDone     Phase = "done"
)

// Status answers QueryStatus. Progress inside running activities is in their Heartbeats.
type Status struct {
	Phase Phase `json:"phase"`
	// Plan is nil until a conversion has been planned.
	Plan   *Overview `json:"plan,omitempty"`
	Device *Device   `json:"device,omitempty"`
	// Units has a letter for each unit: UnitWaiting, UnitRunning, UnitDone or UnitReused.
	Units string `json:"units,omitempty"`
	// Sizes holds the bytes of each unit.
	Sizes []int64 `json:"sizes,omitempty"`
	// Chosen is the Note of the search's latest Choice.
	Chosen string `json:"chosen,omitempty"`
	// Calibrated says of each unit whether it is a calibrated block.
	Calibrated []bool `json:"sequential,omitempty"`
	// LastUnitAt is when a unit last finished.
	LastUnitAt time.Time `json:"last_unit_at,omitzero"`
	// Backward counts the batches of PhaseBackward.
	Backward Count `json:"backward,omitzero"`
}

// Count is how many of some tasks have finished.
type Count struct {
	Done  int `json:"done"`
	Total int `json:"total"`
}

// The states of a unit in Status.Units.
const (
	UnitWaiting = '.'
	UnitRunning = 'r'
	UnitDone    = 'd'
	UnitReused  = 'k'
)

// LocalHeartbeatTimeout suits a server on the worker's own host, where no network can fail and heartbeats cost nothing.
const LocalHeartbeatTimeout = 5 * time.Second

// Heartbeat is the detail that a running activity reports.
type Heartbeat struct {
	Done  int64 `json:"done"`
	Total int64 `json:"total"`
	// Waiting is the reason last given to ReportWait.
	Waiting string `json:"waiting,omitempty"`
	// Failures counts the attempts that returned an error. An attempt whose worker died does not count.
	Failures int `json:"failures,omitempty"`
	// Waited is the total time spent waiting for a store to recover from errors.
	Waited time.Duration `json:"waited,omitempty"`
}

// Overview is the part of a plan that people read.
type Overview struct {
	Source       string `json:"source"`
	SourceFormat string `json:"source_format"`
	To           string `json:"to"`
	Parameters   int64  `json:"parameters"`
	SourceBytes  int64  `json:"source_bytes"`
	OutputBytes  int64  `json:"output_bytes"`
	// LargestOutputBytes is set until a search has chosen: the output will then have from OutputBytes to about this
	// many.
	LargestOutputBytes int64 `json:"largest_output_bytes,omitempty"`
	// BitsPerWeight counts scales and the weights that stay dense.
	BitsPerWeight float64 `json:"bits_per_weight"`
	Converted     int     `json:"tensors_converted"`
	Copied        int     `json:"tensors_copied"`
	Shards        int     `json:"shards"`
	// DiskBytes is the most that the job holds on disk, and MemoryBytes roughly the most in memory.
	DiskBytes   int64 `json:"disk_bytes"`
	MemoryBytes int64 `json:"memory_bytes"`
	// Seconds is a rough time for the whole job, once a device is known.
	Seconds float64  `json:"seconds"`
	Notes   []string `json:"notes,omitempty"`
}

// Estimate adds the job's time, and the memory of its checks, given the device that they run on.
func (o *Overview) Estimate(checks Prepared, device Device) {
	const diskBytesPerSecond, startUp = 1.5e9, 300 * time.Millisecond
	diskSeconds := float64(o.SourceBytes+o.DiskBytes) / diskBytesPerSecond
	o.Seconds = startUp.Seconds() + diskSeconds + checks.Flops/device.FlopsPerSecond
	o.MemoryBytes += checks.MemoryBytes
}
