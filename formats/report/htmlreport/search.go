package htmlreport

import (
	"math"
	"slices"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
)

// searchView is the curve of size against KL, and the points on it that were run.
type searchView struct {
	*report.Search
	Chart *chart
	Rows  []searchRow
}

type searchRow struct {
	report.CurvePoint
	IsChosen bool
}

func newSearchView(search *report.Search) *searchView {
	if search == nil || len(search.Curve) == 0 {
		return nil
	}
	view := &searchView{Search: search, Chart: sizeAgainstKL(search)}
	for i, point := range search.Curve {
		if isChosen := search.Point() == &search.Curve[i]; isChosen || point.Measured || point.MissedKL > 0 {
			view.Rows = append(view.Rows, searchRow{point, isChosen})
		}
	}
	return view
}

// sizeAgainstKL draws the curve, the target and the chosen point. The library spaces values evenly, so the curve is
// sampled at even sizes.
func sizeAgainstKL(search *report.Search) *chart {
	const steps = 140
	curve := search.Curve
	smallest, span := curve[0].Bytes, curve[len(curve)-1].Bytes-curve[0].Bytes
	if span <= 0 {
		return nil
	}
	c := &chart{
		Title: "Mean KL on the search text by size of the output", XTitle: "Size of the output", format: number,
		maxLabels: 4,
	}
	var kls []float64
	for step := range int64(steps + 1) {
		size := smallest + span*step/steps
		above := max(1, slices.IndexFunc(curve, func(point report.CurvePoint) bool { return point.Bytes >= size }))
		from, to := curve[above-1], curve[above]
		kls = append(kls, from.KL+(to.KL-from.KL)*float64(size-from.Bytes)/float64(max(to.Bytes-from.Bytes, 1)))
		c.labels = append(c.labels, job.ByteSize(size).String())
	}
	c.series = [][]float64{kls}
	if search.TargetKL > 0 {
		c.series = append(c.series, slices.Repeat([]float64{search.TargetKL}, steps+1))
	}
	if point := search.Point(); point != nil {
		c.marks = slices.Repeat([]float64{math.NaN()}, steps+1)
		c.marks[min(max((steps*(point.Bytes-smallest)+span/2)/span, 0), steps)] = point.KL
	}
	return c
}
