package htmlreport

import (
	"fmt"
	"math"

	"github.com/requant-project/requant/formats/report"
)

// tuningView is the loss curves of the blocks that were trained.
type tuningView struct {
	Steps, Improved int
	// Mean is the losses as shares of each block's first, and ByLayer the held-out loss before and after.
	Mean, ByLayer *chart
	Blocks        []tunedBlock
}

type tunedBlock struct {
	Layer, KeptStep int
	Change          string
	Chart           *chart
}

func newTuningView(calibration *report.Calibration) *tuningView {
	view := &tuningView{Steps: calibration.TuneSteps}
	var layers []int
	var before, after []float64
	var curves []*report.Tuning
	for _, layer := range calibration.Layers {
		curve := layer.Tuning
		if curve == nil || len(curve.Points) == 0 {
			continue
		}
		if curve.KeptStep > 0 {
			view.Improved++
		}
		first, kept := curve.Points[0].HeldOut, curve.Kept().HeldOut
		layers = append(layers, layer.Layer)
		before, after = append(before, first), append(after, kept)
		curves = append(curves, curve)
		chart := lossCurve(fmt.Sprint("Loss of layer ", layer.Layer), curve)
		view.Blocks = append(view.Blocks, tunedBlock{layer.Layer, curve.KeptStep, change(first, kept), chart})
	}
	if len(curves) == 0 {
		return nil
	}
	view.Mean = lossCurve("Mean loss over the layers, held out and in training", curves...)
	const title = "Held-out loss by layer, after and before tuning"
	view.ByLayer = lines(title, "Layer", number, after, before).over(layers)
	return view
}

// lossCurve plots the mean of some curves, each as a share of its first held-out loss. One that ended early counts
// while it lasts.
func lossCurve(title string, curves ...*report.Tuning) *chart {
	var steps []int
	var heldOut, training, counts []float64
	for _, curve := range curves {
		for i, point := range curve.Points {
			if i == len(steps) {
				steps = append(steps, point.Step)
				heldOut, training, counts = append(heldOut, 0), append(training, 0), append(counts, 0)
			}
			if first := curve.Points[0].HeldOut; first > 0 {
				heldOut[i] += point.HeldOut / first
				training[i] += point.Training / first
				counts[i]++
			}
		}
	}
	for i, count := range counts {
		heldOut[i], training[i] = heldOut[i]/count, training[i]/count
	}
	training[0] = math.NaN() // nothing has been trained on yet
	return lines(title, "Step", percent, heldOut, training).over(steps).omittingZero()
}
