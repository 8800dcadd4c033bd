package report

// Search says how a conversion with a target for its mean KL chose the modules that stay dense.
type Search struct {
	TargetKL float64 `json:"target_kl"`
	// Tokens is the length of the search text.
	Tokens int `json:"tokens"`
	// Curve starts with nothing dense. Each point keeps one module more, up to half of the weights.
	Curve []CurvePoint `json:"curve"`
	// Chosen is the output's index in Curve, and nil if no point meets the target.
	Chosen *int `json:"chosen"`
	// Dense lists what the chosen point keeps dense, as patterns for --skip.
	Dense []string `json:"dense"`
}

// CurvePoint is an output that the search could choose.
type CurvePoint struct {
	// Module is what this point keeps dense and the one before does not. Fused projections have vLLM's name.
	Module string `json:"module,omitempty"`
	Bytes  int64  `json:"bytes"`
	// DenseShare is the share kept dense of the weights that would otherwise be quantized.
	DenseShare float64 `json:"dense_share"`
	// KL is the mean on the search text. Unless Measured, it is estimated between the points that are.
	KL       float64 `json:"kl"`
	Measured bool    `json:"measured,omitempty"`
	// MissedKL is the mean on the validation text, for a point that was tried and was above the target.
	MissedKL float64 `json:"missed_kl,omitempty"`
}

// Point returns the chosen point, or nil.
func (s *Search) Point() *CurvePoint {
	if s.Chosen == nil || *s.Chosen < 0 || *s.Chosen >= len(s.Curve) {
		return nil
	}
	return &s.Curve[*s.Chosen]
}

// Misses counts the points that the gate turned down.
func (s *Search) Misses() (count int) {
	for _, point := range s.Curve {
		if point.MissedKL > 0 {
			count++
		}
	}
	return count
}
