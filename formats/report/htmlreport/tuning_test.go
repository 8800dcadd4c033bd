package htmlreport

import (
	"slices"
	"testing"

	"github.com/requant-project/requant/formats/report"
)

func TestTuningCurvesAreSharesOfTheirStarts(t *testing.T) {
	view := newTuningView(&report.Calibration{TuneSteps: 20, Layers: []report.CalibratedLayer{
		{Layer: 0, Tuning: &report.Tuning{KeptStep: 20, Points: []report.TuningPoint{{HeldOut: 4},
			{Step: 10, HeldOut: 3, Training: 2}, {Step: 20, HeldOut: 2, Training: 1}}}},
		{Layer: 1},
		{Layer: 2, Tuning: &report.Tuning{Points: []report.TuningPoint{{HeldOut: 8}, {Step: 10, HeldOut: 10, Training: 8}}}},
	}})
	if mean := view.Mean; !slices.Equal(mean.labels, []string{"0", "10", "20"}) ||
		!slices.Equal(mean.series[0], []float64{1, 1, 0.5}) || !slices.Equal(mean.series[1][1:], []float64{0.75, 0.25}) {
		t.Errorf("the mean curve is %+v", mean)
	}
	if byLayer := view.ByLayer; view.Improved != 1 || !slices.Equal(byLayer.labels, []string{"0", "2"}) ||
		!slices.Equal(byLayer.series[0], []float64{2, 8}) {
		t.Errorf("%d layers improved, and the chart is %+v", view.Improved, byLayer)
	}
	if _, err := view.Blocks[1].Chart.SVG(); err != nil {
		t.Error(err)
	}
}
