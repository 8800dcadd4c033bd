package validate

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/work"
)

// addCalibration gathers what each calibrated block found.
func addCalibration(ctx context.Context, j *work.Job, units []job.Unit, verdict *report.Report) error {
	planned := j.Plan.Calibration
	if planned == nil {
		return nil
	}
	c := &report.Calibration{
		Stages: j.Plan.Encoding.StagesOn(), TuneSteps: j.Plan.Encoding.Tune,
		Windows: len(planned.Windows), Requested: j.Plan.Encoding.CalibrationSamples,
		Notes: slices.Clone(planned.Notes), Layers: []report.CalibratedLayer{},
	}
	if c.Windows > 0 {
		c.SeqLen = len(planned.Windows[0])
	}
	note := func(format string, args ...any) {
		c.Notes = append(c.Notes, fmt.Sprintf(format, args...))
		verdict.Notes = append(verdict.Notes, c.Notes[len(c.Notes)-1])
	}
	cold, experts, notFinite := 0, 0, 0
	for index := planned.FirstUnit; index < len(units) && units[index].Attempt != ""; index++ {
		var layer report.CalibratedLayer
		path := j.Units.File(index, units[index].Attempt, work.FiguresExtension)
		if found, err := work.ReadJSON(ctx, j.Store, path, &layer); !found {
			return cmp.Or(err, fmt.Errorf("%s is missing or damaged", path))
		}
		c.Layers = append(c.Layers, layer)
		cold += len(layer.ColdExperts)
		experts += len(layer.ExpertTokens)
		if layer.GradientsNotFinite {
			notFinite++
		}
	}
	if cold > 0 {
		note("%d of %d experts were routed too few calibration tokens to learn from; "+
			"more or more varied text would reach them.", cold, experts)
	}
	if notFinite > 0 {
		note("The gradients were not finite in %d of %d blocks, so those were rounded as with --fast.",
			notFinite, len(c.Layers))
	}
	verdict.Calibration = c
	return nil
}
