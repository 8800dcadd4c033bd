package search

import (
	"fmt"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
)

// describe returns the search's part of the report.
func describe(baseline *plan.Plan, modules []plan.Module, c *curve, point int, misses []job.Miss) *report.Search {
	windows := baseline.Search.Windows
	found := &report.Search{
		TargetBytes: int64(baseline.Encoding.TargetSize), Tokens: len(windows) * len(windows[0]), Dense: []string{},
	}
	if target := baseline.Encoding.TargetKL; target != nil {
		found.TargetKL = *target
	}
	var quantized, dense int64
	for _, module := range modules {
		quantized += module.Parameters
	}
	next := report.CurvePoint{Bytes: baseline.Overview.OutputBytes}
	for i := range c.last() + 1 {
		if i > 0 {
			s := c.ranked[i-1]
			if s.IsDense() {
				dense += s.Parameters
			}
			next.Module, next.Format, next.Bytes = s.Name, s.Variant, next.Bytes+s.added
			next.DenseShare = float64(dense) / float64(quantized)
		}
		_, next.Measured = c.measured[i]
		next.KL = c.kl(i)
		found.Curve = append(found.Curve, next)
	}
	for _, miss := range misses {
		found.Curve[miss.Point].MissedKL = miss.KL
	}
	if point != outOfReach {
		found.Chosen = &point
	}
	for _, upgrade := range c.upgrades(point) {
		if upgrade.IsDense() {
			found.Dense = append(found.Dense, upgrade.Patterns()...)
		} else {
			found.Formats = append(found.Formats, report.ModuleFormat{Module: upgrade.Name, Format: upgrade.Variant})
		}
	}
	return found
}

func announce(found *report.Search, misses []job.Miss) (note string) {
	if len(misses) > 0 {
		miss := misses[len(misses)-1]
		note = fmt.Sprintf("At %v, the mean KL on the validation text is %.4g, above the target. ",
			job.ByteSize(found.Curve[miss.Point].Bytes), miss.KL)
	}
	point := found.Point()
	if point == nil {
		return note + "The target is out of reach."
	}
	return note + fmt.Sprintf("Keeping %s, for %v and a mean KL of about %.4g on the search text.",
		found.Mix(), job.ByteSize(point.Bytes), point.KL)
}
