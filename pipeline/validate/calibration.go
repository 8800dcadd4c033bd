package validate

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/storage"
)

// CalibrationExtension ends the name of the file in which a block's attempt leaves its report.CalibratedLayer.
const CalibrationExtension = "calibration"

// addCalibration gathers what each calibrated block found.
func addCalibration(ctx context.Context, j *work.Job, units []job.Unit, verdict *report.Report) error {
	planned := j.Plan.Calibration
	if planned == nil {
		return nil
	}
	c := &report.Calibration{
		Stages: j.Plan.Encoding.StagesOn(), Windows: len(planned.Windows), Requested: j.Plan.Encoding.CalibrationSamples,
		TuneSteps: j.Plan.Encoding.Tune, Notes: slices.Clone(planned.Notes), Layers: []report.CalibratedLayer{},
	}
	if c.Windows > 0 {
		c.SeqLen = len(planned.Windows[0])
	}
	cold, experts := 0, 0
	for index := planned.FirstUnit; index < len(units) && units[index].Attempt != ""; index++ {
		data, err := storage.ReadFile(ctx, j.Store, j.Units.File(index, units[index].Attempt, CalibrationExtension))
		if err != nil {
			return err
		}
		var layer report.CalibratedLayer
		if err := json.Unmarshal(data, &layer); err != nil {
			return fmt.Errorf("reading the figures of block %d: %w", index-planned.FirstUnit, err)
		}
		c.Layers, cold, experts = append(c.Layers, layer), cold+len(layer.ColdExperts), experts+len(layer.ExpertTokens)
	}
	if cold > 0 {
		note := fmt.Sprintf("%d of %d experts were routed too few calibration tokens to learn from; more or more varied text would reach them.", cold, experts)
		c.Notes, verdict.Notes = append(c.Notes, note), append(verdict.Notes, note)
	}
	verdict.Calibration = c
	return nil
}
