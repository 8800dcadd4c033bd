package job

import (
	"cmp"
	"slices"
	"strings"
)

// The stages of calibration, and the name for plain rounding.
const (
	StageScales   = "scales"
	StageRange    = "range"
	StageFeedback = "feedback"
	NoStages      = "none"
)

// Stages lists the stages of AWQ in the order that they run.
var Stages = []string{StageScales, StageRange, StageFeedback}

// Defaults and limits of calibration.
const (
	DefaultCalibrationSamples = 128
	MaxCalibrationTokens      = 1 << 22
	MaxTuneSteps              = 100_000
	// MinTuneSamples leaves a window to train on when one is held out.
	MinTuneSamples = 2
)

func (e *Encoding) normalizeCalibration() error {
	switch {
	case e.To != ToAWQ && e.AWQStages != "":
		return misuse("awq-stages", "applies to awq only")
	case e.To != ToNF4 && e.Calibrated:
		return misuse("calibrated", "applies to nf4 only; awq is always calibrated")
	case e.Tune < 0 || e.Tune > MaxTuneSteps:
		return misuse("tune", "must be between 0 and %d steps", MaxTuneSteps)
	}
	e.Calibrated = e.Calibrated || e.ImpliesCalibrated()
	if e.To == ToAWQ && e.AWQStages != NoStages {
		named := strings.Split(cmp.Or(strings.ReplaceAll(e.AWQStages, " ", ""), strings.Join(Stages, ",")), ",")
		if slices.ContainsFunc(named, func(stage string) bool { return !slices.Contains(Stages, stage) }) {
			return misuse("awq-stages", "must be %s, or some of %s joined by commas, not %q", NoStages, strings.Join(Stages, ", "), e.AWQStages)
		}
		e.AWQStages = strings.Join(slices.DeleteFunc(slices.Clone(Stages), func(stage string) bool { return !slices.Contains(named, stage) }), ",")
	}
	if len(e.StagesOn()) == 0 {
		return e.refuseCalibration()
	}
	switch e.CalibrationSamples = cmp.Or(e.CalibrationSamples, DefaultCalibrationSamples); {
	case e.CalibrationSamples < 0:
		return misuse("calibration-samples", "must be more than zero")
	case e.Tune > 0 && e.CalibrationSamples < MinTuneSamples:
		return misuse("calibration-samples", "must be at least %d for tuning, which holds some out", MinTuneSamples)
	}
	return nil
}

// ImpliesCalibrated reports whether an NF4 encoding has an option that only calibration would use.
// With a target KL the calibration data is the search's text, so it implies nothing.
func (e *Encoding) ImpliesCalibrated() bool {
	namesData := e.Calibration != "" || e.CalibrationSamples != 0
	return canonicalTarget(e.To) == ToNF4 && (e.Tune > 0 || namesData && e.TargetKL == nil)
}

// refuseCalibration rejects calibration flags when the format is not calibrated.
func (e *Encoding) refuseCalibration() error {
	const unused = "applies only to nf4, and to awq with at least one stage or a target-kl"
	switch {
	case e.Tune > 0:
		return misuse("tune", "applies only to nf4, and to awq with at least one stage")
	case e.TargetKL != nil && e.CalibrationSamples >= 0: // the search reads the text
	case e.CalibrationSamples < 0:
		return misuse("calibration-samples", "must be more than zero")
	case e.Calibration != "":
		return misuse("calibration", unused)
	case e.CalibrationSamples != 0:
		return misuse("calibration-samples", unused)
	}
	return nil
}

// StagesOn lists the stages of a normalized encoding. NF4 folds no scales, so that an adapter
// trained on the output still fits the source.
func (e Encoding) StagesOn() []string {
	switch {
	case e.Calibrated:
		return []string{StageRange, StageFeedback}
	case e.AWQStages == "" || e.AWQStages == NoStages:
		return []string{}
	}
	return strings.Split(e.AWQStages, ",")
}
