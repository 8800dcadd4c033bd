package main

import (
	"fmt"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
)

// describeSize gives a range for an output whose search has yet to choose.
func describeSize(plan job.Overview) string {
	if plan.LargestOutputBytes == 0 {
		return job.ByteSize(plan.OutputBytes).String()
	}
	return fmt.Sprintf("%v to %v", job.ByteSize(plan.OutputBytes), job.ByteSize(plan.LargestOutputBytes))
}

func describeSearch(search *report.Search) string {
	point, text := search.Point(), ""
	switch {
	case point == nil:
		text = "is out of reach"
	case *search.Chosen == 0:
		text = "is met with nothing kept dense"
	default:
		text = fmt.Sprintf("keeps %s dense: %.1f%% of the blocks' weights, for %v more",
			plural(*search.Chosen, "module"), 100*point.DenseShare, job.ByteSize(point.Bytes-search.Curve[0].Bytes))
	}
	if misses := search.Misses(); misses > 0 {
		text += ", after " + plural(misses, "smaller output") + " missed it"
	}
	return fmt.Sprintf("a KL of %g %s", search.TargetKL, text)
}
