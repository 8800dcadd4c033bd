package job

import (
	"encoding/json"
	"fmt"
	"regexp"
)

// Location is a checkpoint that a worker can open.
type Location struct {
	Path string `json:"path"`
	// Name is what reports call it: never a local path.
	Name string `json:"name"`
}

// Owner identifies the job that has claimed an output.
type Owner struct {
	Workflow string `json:"workflow"`
	// Run is the first run of the workflow, which stays the same across continue-as-new.
	Run string `json:"run"`
}

// Task is the input of the activities that see only a conversion's request.
type Task struct {
	Request Convert `json:"request"`
	Owner   Owner   `json:"owner"`
}

// Claimed is the result of claiming an output.
type Claimed struct {
	// Finished is set if an earlier run of the same request had passed, and only publishing was left.
	Finished *Result `json:"finished,omitempty"`
}

// Release is the input of the activity that gives up a claim.
type Release struct {
	Task
	// Discard deletes finished work too. Otherwise it waits for the next run.
	Discard bool `json:"discard"`
}

// Planned is the result of planning. The plan itself is a file in the work folder.
type Planned struct {
	Digest  string   `json:"digest"`
	Stages  []Stage  `json:"stages"`
	Summary Overview `json:"summary"`
	Checks  Prepared `json:"checks"`
	// NeedsAssembly says that the units have to be regrouped into the output's shards.
	NeedsAssembly bool `json:"needs_assembly,omitempty"`
}

// Stage is a run of consecutive units that one activity makes.
type Stage struct {
	Activity string `json:"activity"`
	// Sizes holds the bytes of each unit.
	Sizes []int64 `json:"sizes"`
	// WaitsFor is what a unit needs before it starts. It is empty if the units are independent.
	WaitsFor Dependency `json:"waits_for,omitempty"`
	// MaxInFlight goes with PreviousFirstBatch. It bounds the units from the first unfinished one to the last started.
	MaxInFlight int `json:"max_in_flight,omitempty"`
	// OnDevice says that the units run the model, on the job's GPU if it has one.
	OnDevice bool `json:"on_device,omitempty"`
	// BackwardBatches is how many tasks of ActivityBackpropagate come before the units, and BackwardInFlight
	// how many of them may run at once.
	BackwardBatches  int `json:"backward_batches,omitempty"`
	BackwardInFlight int `json:"backward_in_flight,omitempty"`
}

// Dependency is something that a unit waits for.
type Dependency string

// The dependencies.
const (
	// PreviousUnit means that the unit before must be finished.
	PreviousUnit Dependency = "previous_unit"
	// PreviousFirstBatch means that the unit before must be finished, or have sent SignalFirstBatch.
	PreviousFirstBatch Dependency = "previous_first_batch"
)

// UnmarshalJSON also reads the stages of stored histories, in which "sequential" means in order and on the device.
func (s *Stage) UnmarshalJSON(data []byte) error {
	type fields Stage
	stored := struct {
		*fields
		Sequential bool `json:"sequential"`
	}{fields: (*fields)(s)}
	err := json.Unmarshal(data, &stored)
	if stored.Sequential {
		s.WaitsFor, s.OnDevice = PreviousUnit, true
	}
	return err
}

// Prepared says which checks can run, and where.
type Prepared struct {
	// ForwardSkipped says why no forward pass will run.
	ForwardSkipped string `json:"forward_skipped,omitempty"`
	// Flops is roughly the arithmetic that the job's device will do.
	Flops float64 `json:"flops"`
	// MemoryBytes is roughly what that work holds at once.
	MemoryBytes int64 `json:"memory_bytes"`
	// TempBytes is what the gradient check keeps under TMPDIR.
	TempBytes int64 `json:"temp_bytes,omitempty"`
	// CPU is the planning worker's own processor.
	CPU Device `json:"cpu"`
	// GPUSeen is false when no GPU worker has polled lately, which saves waiting for one.
	GPUSeen bool `json:"gpu_seen,omitempty"`
}

// Device describes a place for tensor work.
type Device struct {
	Name string `json:"name"`
	// FlopsPerSecond is a rough rate, for estimates.
	FlopsPerSecond float64 `json:"flops_per_second"`
	// Hint names the worker's GPUs that cannot be used, and says why.
	Hint string `json:"hint,omitempty"`
}

// Draft is a conversion's unpublished output, as far as it has got.
type Draft struct {
	Task
	// Plan is the plan's digest.
	Plan string `json:"plan"`
	// Files names the attempt whose copies of the config and other files count.
	Files string `json:"files,omitempty"`
	Units []Unit `json:"units,omitempty"`
	// Shards is empty unless the units have been assembled into other files.
	Shards []Shard `json:"shards,omitempty"`
}

// Shard is a weights file of a draft that has been read back.
type Shard struct {
	// File is its name in the folder of the units.
	File string `json:"file"`
	// Stamp changes if the file is touched.
	Stamp string `json:"stamp"`
}

// UnitFileName names one of the files that an attempt at a unit, or at assembly, writes.
func UnitFileName(index int, attempt, extension string) string {
	return fmt.Sprintf("%05d.%s.%s", index, attempt, extension)
}

var isShardFile = regexp.MustCompile(`^\d+\.[a-z0-9]+\.[a-z]+$`).MatchString

// ShardFiles lists the files that the draft would publish as its weights.
func (d Draft) ShardFiles() []Shard {
	if len(d.Shards) > 0 {
		return d.Shards
	}
	shards := make([]Shard, len(d.Units))
	for index, unit := range d.Units {
		shards[index] = Shard{File: UnitFileName(index, unit.Attempt, "safetensors"), Stamp: unit.Stamp}
	}
	return shards
}

// IsToken reports whether a name is like those of attempts and digests, and so is safe in a path.
var IsToken = regexp.MustCompile(`^[a-z0-9]{1,64}$`).MatchString

// Check refuses a draft with a name that could lead out of its work folder.
func (d Draft) Check() error {
	isSafe := IsToken(d.Plan) && (d.Files == "" || IsToken(d.Files))
	for _, unit := range d.Units {
		isSafe = isSafe && (unit.Attempt == "" || IsToken(unit.Attempt))
	}
	for _, shard := range d.Shards {
		isSafe = isSafe && isShardFile(shard.File)
	}
	if !isSafe {
		return Refuse("the job's state names files that requant did not write")
	}
	return nil
}

// UnitTask is the input of the activity that makes one unit. Its Draft lists no units.
type UnitTask struct {
	Draft
	Index int `json:"index"`
	// Previous is the unit before, if this one depends on it and it has finished.
	Previous *Unit `json:"previous,omitempty"`
	// Overlap is how far back the first unfinished unit lies, in a stage whose units wait for something.
	Overlap int `json:"overlap,omitempty"`
}

// BackwardTask is the input of the activity that backpropagates one batch of the calibration tokens.
type BackwardTask struct {
	Draft
	Batch int `json:"batch"`
}

// Unit is one part of the output's weights that has been written, synced and read back.
type Unit struct {
	// Attempt is part of the name of each of its files, so that no two attempts share one.
	Attempt  string `json:"attempt,omitempty"`
	Checksum string `json:"checksum,omitempty"`
	// Stamp changes if the shard is touched after it was read back.
	Stamp string `json:"stamp,omitempty"`
	// Source is the fingerprint of the source that the unit was made from.
	Source string `json:"source,omitempty"`
	// Reused is set when an earlier run made the unit.
	Reused bool `json:"reused,omitempty"`
	// Fault says how the shard differed from its source, in which case it is gone.
	Fault string `json:"fault,omitempty"`
}

// Pair is the result of locating the two sides of a Validate workflow.
type Pair struct {
	Source    Location `json:"source"`
	Candidate Location `json:"candidate"`
	Checks    Prepared `json:"checks"`
}

// CheckTask is the input of the validating activities: a Draft or a Pair, and the findings so far.
type CheckTask struct {
	Draft  *Draft `json:"draft,omitempty"`
	Pair   *Pair  `json:"pair,omitempty"`
	Checks Checks `json:"checks"`
	Run    string `json:"run"`
	// DeviceHint is the Hint of the job's device, for the report.
	DeviceHint string `json:"device_hint,omitempty"`

	Weights  Finding `json:"weights,omitzero"`
	Forward  Finding `json:"forward,omitzero"`
	Gradient Finding `json:"gradient,omitzero"`
}

// Finding is the outcome of one check.
type Finding struct {
	// Figures is the check's part of the report. It is empty if Skipped or Fault says why.
	Figures json.RawMessage `json:"figures,omitempty"`
	Skipped string          `json:"skipped,omitempty"`
	// Fault is something wrong with the candidate that kept the check from finishing.
	Fault  string   `json:"fault,omitempty"`
	Device string   `json:"device,omitempty"`
	Notes  []string `json:"notes,omitempty"`
}

// Verdict is the headline of a report.
type Verdict struct {
	Passed   bool     `json:"passed"`
	Failures []string `json:"failures,omitempty"`
	KLMean   *float64 `json:"kl_mean,omitempty"`
}

// Result is what a workflow returns, and the details of its ErrorGate.
type Result struct {
	Verdict
	// Output is the published folder.
	Output string `json:"output,omitempty"`
	// ReportPath is where a conversion's report is saved, whether or not it passed.
	ReportPath string          `json:"report_path,omitempty"`
	Report     json.RawMessage `json:"report"`
	// ReusedUnits counts the units that an earlier run had made.
	ReusedUnits int `json:"reused_units,omitempty"`
	// Plan and Device are those of a conversion's last Status, which a short job may never be asked for.
	Plan   *Overview `json:"plan,omitempty"`
	Device *Device   `json:"device,omitempty"`
}
