package job

// Searches reports whether an encoding has a target for its KL or its size.
func (e Encoding) Searches() bool { return e.TargetKL != nil || e.TargetSize > 0 }

// TargetFlag names the option that starts the encoding's search.
func (e Encoding) TargetFlag() string {
	if e.TargetSize > 0 {
		return "--target-size"
	}
	return "--target-kl"
}

// SearchTask is the input of the activity that chooses which modules get more bits.
type SearchTask struct {
	// Baseline is the finished draft in which none does.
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
	// Point counts the steps to more precise formats. At 0, the plan's units are the baseline's.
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
