package report

// Calibration says what a calibrated conversion learned from, and how much each stage reduced the error.
type Calibration struct {
	// Stages are those that were on: "scales", "range" and "feedback".
	Stages []string `json:"stages"`
	// Windows counts the windows of SeqLen tokens that were used, and Requested those that were asked for.
	Windows   int `json:"windows"`
	Requested int `json:"windows_requested"`
	SeqLen    int `json:"seq_len"`
	// TuneSteps is how many steps each block was trained for.
	TuneSteps int `json:"tune_steps,omitempty"`
	// Notes say where there was too little data. They are among the report's notes too.
	Notes  []string          `json:"notes,omitempty"`
	Layers []CalibratedLayer `json:"layers"`
}

// CalibratedLayer is one decoder block.
type CalibratedLayer struct {
	Layer   int                `json:"layer"`
	Linears []CalibratedLinear `json:"linears"`
	// ExpertTokens counts the calibration tokens that were routed to each expert.
	ExpertTokens []int `json:"expert_tokens,omitempty"`
	// ColdExperts got too few to learn from, and Fallback says how their down projections were rounded instead.
	ColdExperts []int  `json:"cold_experts,omitempty"`
	Fallback    string `json:"fallback,omitempty"`
	// GradientsNotFinite says that the backward pass overflowed, so that the block was rounded as --fast does it.
	GradientsNotFinite bool `json:"gradients_not_finite,omitempty"`
	// Tuning is nil unless the block was trained. The figures of Linears are from before that.
	Tuning *Tuning `json:"tuning,omitempty"`
}

// Tuning is a block's loss curve. A loss is the mean, over tokens, of the squared error of the block's output
// as a share of the square of the source's, so it includes the error of the blocks before.
type Tuning struct {
	// Points start with the calibrated block, at step 0.
	Points []TuningPoint `json:"points"`
	// KeptStep is that of the least held-out loss, whose state was written.
	KeptStep int `json:"kept_step"`
}

// TuningPoint is the losses after some steps.
type TuningPoint struct {
	Step    int     `json:"step"`
	HeldOut float64 `json:"held_out_loss"`
	// Training is the mean over the mini-batches since the point before.
	Training float64 `json:"training_loss,omitempty"`
}

// Kept returns the point whose state was written.
func (t *Tuning) Kept() TuningPoint {
	for _, point := range t.Points {
		if point.Step == t.KeptStep {
			return point
		}
	}
	return TuningPoint{}
}

// CalibratedLinear is one linear layer of a block or, with "*" in its name, one projection of all its routed experts.
type CalibratedLinear struct {
	// Module is the path inside the block, such as "self_attn.q_proj".
	Module string `json:"module"`
	// Count is how many layers this stands for. Scales, Range and Feedback count those that kept the stage.
	Count    int `json:"count"`
	Scales   int `json:"scales"`
	Range    int `json:"range"`
	Feedback int `json:"feedback"`
	// Fisher counts those that kept the rounding with gradients.
	Fisher int `json:"fisher,omitempty"`
	// Error is the norm of the outputs' error on held-out tokens, over that of the outputs. PlainError is
	// the same under plain rounding. Where there were no such tokens, both are those of the weight itself.
	// Over several layers they are means.
	Error      float64 `json:"error"`
	PlainError float64 `json:"plain_error"`
}
