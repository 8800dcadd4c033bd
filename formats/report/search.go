package report

import (
	"fmt"
	"maps"
	"slices"

	"github.com/dustin/go-humanize/english"
)

// Search says how a conversion with a target chose the modules that get more bits.
type Search struct {
	// One of the two targets is set.
	TargetKL    float64 `json:"target_kl,omitempty"`
	TargetBytes int64   `json:"target_bytes,omitempty"`
	// Tokens is the length of the search text.
	Tokens int `json:"tokens"`
	// Curve starts with one format throughout. Each point gives one module a more precise one.
	Curve []CurvePoint `json:"curve"`
	// Chosen is the output's index in Curve, and nil if no point meets the target.
	Chosen *int `json:"chosen"`
	// Dense lists what the chosen point keeps dense, as patterns for --skip.
	Dense []string `json:"dense"`
	// Formats lists the modules to which it gives another quantized format.
	Formats []ModuleFormat `json:"formats,omitempty"`
}

// ModuleFormat is a module and its format, such as "int8" or "int4-g32". Fused projections have vLLM's name.
type ModuleFormat struct {
	Module string `json:"module"`
	Format string `json:"format"`
}

// CurvePoint is an output that the search could choose.
type CurvePoint struct {
	// Module is where this point differs from the one before. It gets Format, or stays dense if that is empty.
	Module string `json:"module,omitempty"`
	Format string `json:"format,omitempty"`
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

// Mix says in words what the chosen point changes, such as "3 modules in int8 and 2.0% of the weights dense".
func (s *Search) Mix() string {
	counts := map[string]int{}
	for _, module := range s.Formats {
		counts[module.Format]++
	}
	var parts []string
	for _, format := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, english.Plural(counts[format], "module", "")+" in "+format)
	}
	if point := s.Point(); point != nil && point.DenseShare > 0 {
		parts = append(parts, fmt.Sprintf("%.1f%% of the blocks' weights dense", 100*point.DenseShare))
	}
	if len(parts) == 0 {
		return "one format throughout"
	}
	return english.WordSeries(parts, "and")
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
