package job

// SearchTask is the input of the activity that chooses which modules stay dense.
type SearchTask struct {
	// Baseline is the finished draft in which no module stays dense.
	Baseline Draft `json:"baseline"`
	// Missed is the previous choice, if there was one.
	Missed *Miss `json:"missed,omitempty"`
}

// Miss is a choice whose mean KL on the validation text was above the target.
type Miss struct {
	Point int     `json:"point"`
	KL    float64 `json:"kl"`
}

// Choice is the result of a search: a point on the curve of size against KL, and the plan for it.
type Choice struct {
	// Point counts the modules that stay dense. At 0, the plan's units are the baseline's.
	Point   int      `json:"point"`
	Digest  string   `json:"digest"`
	Stages  []Stage  `json:"stages"`
	Summary Overview `json:"summary"`
	// NeedsAssembly is as in Planned.
	NeedsAssembly bool `json:"needs_assembly,omitempty"`
	// OutOfReach says that no point meets the target. The plan is then only for the report.
	OutOfReach bool `json:"out_of_reach,omitempty"`
	// Note describes the choice, for the job's progress display.
	Note string `json:"note,omitempty"`
}
