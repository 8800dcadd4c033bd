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
		text = "is met with one format throughout"
	default:
		text = fmt.Sprintf("keeps %s, for %v more", search.Mix(), job.ByteSize(point.Bytes-search.Curve[0].Bytes))
	}
	if misses := search.Misses(); misses > 0 {
		text += ", after " + plural(misses, "smaller output") + " missed it"
	}
	if search.TargetBytes > 0 {
		return fmt.Sprintf("a size of %v %s", job.ByteSize(search.TargetBytes), text)
	}
	return fmt.Sprintf("a KL of %g %s", search.TargetKL, text)
}
