package htmlreport

import (
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/report"
)

// calibrationView shows how much calibration reduced the error, by layer and by projection.
type calibrationView struct {
	*report.Calibration
	Chart       *chart
	Tuning      *tuningView
	Projections []*calibratedProjection
	// Cold counts the experts that got too few tokens, and Fallbacks says how they were rounded instead.
	Cold, Experts int
	Fallbacks     []string
}

// calibratedProjection sums one module over the layers. Its errors are sums too, weighted by Count.
type calibratedProjection struct{ report.CalibratedLinear }

func (p *calibratedProjection) add(linear report.CalibratedLinear) {
	p.Count += linear.Count
	p.Scales += linear.Scales
	p.Range += linear.Range
	p.Feedback += linear.Feedback
	p.Fisher += linear.Fisher
	p.Error += linear.Error * float64(linear.Count)
	p.PlainError += linear.PlainError * float64(linear.Count)
}

// Cells are the share of layers that kept each stage, the mean errors, and their difference.
func (p *calibratedProjection) Cells() []string {
	share := func(sum float64) string { return percent(sum / float64(max(p.Count, 1))) }
	return []string{
		share(float64(p.Scales)), share(float64(p.Range)), share(float64(p.Feedback)), share(float64(p.Fisher)),
		share(p.PlainError), share(p.Error), change(p.PlainError, p.Error),
	}
}

// StageList names the stages that were on.
func (v *calibrationView) StageList() string { return strings.Join(v.Stages, ", ") }

func newCalibrationView(calibration *report.Calibration) *calibrationView {
	if calibration == nil || len(calibration.Stages) == 0 {
		return nil
	}
	view := &calibrationView{Calibration: calibration, Tuning: newTuningView(calibration)}
	var layers []int
	var calibrated, plain []float64
	for _, layer := range calibration.Layers {
		view.Cold += len(layer.ColdExperts)
		view.Experts += len(layer.ExpertTokens)
		if layer.Fallback != "" && !slices.Contains(view.Fallbacks, layer.Fallback) {
			view.Fallbacks = append(view.Fallbacks, layer.Fallback)
		}
		if len(layer.Linears) == 0 {
			continue
		}
		var after, before float64
		for _, linear := range layer.Linears {
			view.projection(linear.Module).add(linear)
			after += linear.Error
			before += linear.PlainError
		}
		count := float64(len(layer.Linears))
		layers = append(layers, layer.Layer)
		calibrated = append(calibrated, after/count)
		plain = append(plain, before/count)
	}
	const title = "Error of the projections' outputs by layer, calibrated and plain"
	view.Chart = lines(title, "Layer", percent, calibrated, plain).over(layers)
	return view
}

func (v *calibrationView) projection(module string) *calibratedProjection {
	for _, projection := range v.Projections {
		if projection.Module == module {
			return projection
		}
	}
	projection := &calibratedProjection{report.CalibratedLinear{Module: module}}
	v.Projections = append(v.Projections, projection)
	return projection
}
