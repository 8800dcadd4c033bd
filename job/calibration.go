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

var allStages = strings.Join(Stages, ",")

// Defaults and limits of calibration.
const (
	DefaultCalibrationSamples = 128
	MaxCalibrationTokens      = 1 << 22
	MaxTuneSteps              = 100_000
	// MinTuneSamples leaves a window to train on when one is held out.
	MinTuneSamples = 2
)

// normalizeCalibration applies the rules that span several options of calibration.
func (e *Encoding) normalizeCalibration() (err error) {
	e.Calibrated = e.Calibrated || e.ImpliesCalibrated()
	if e.AWQStages != "" && e.AWQStages != NoStages {
		if e.AWQStages, err = sortStages(e.AWQStages); err != nil {
			return err
		}
	}
	if len(e.StagesOn()) == 0 {
		return e.refuseCalibration()
	}
	e.CalibrationSamples = cmp.Or(e.CalibrationSamples, DefaultCalibrationSamples)
	if e.Tune > 0 && e.CalibrationSamples < MinTuneSamples {
		return usageErrorf("calibration-samples", "must be at least %d for tuning, which holds some out",
			MinTuneSamples)
	}
	return nil
}

// sortStages rewrites a list of stages in the order that they run, without spaces or repeats.
func sortStages(list string) (string, error) {
	named := strings.Split(cmp.Or(strings.ReplaceAll(list, " ", ""), allStages), ",")
	for _, stage := range named {
		if !slices.Contains(Stages, stage) {
			return "", usageErrorf("awq-stages", "must be %s, or some of %s joined by commas, not %q",
				NoStages, strings.Join(Stages, ", "), list)
		}
	}
	isLeftOut := func(stage string) bool { return !slices.Contains(named, stage) }
	return strings.Join(slices.DeleteFunc(slices.Clone(Stages), isLeftOut), ","), nil
}

// ImpliesCalibrated reports whether an NF4 encoding has an option that only calibration would use.
// With a search the calibration data is the search's text, so it implies nothing.
func (e *Encoding) ImpliesCalibrated() bool {
	namesData := e.Calibration != "" || e.CalibrationSamples != 0
	return canonicalTarget(e.To) == ToNF4 && (e.Tune > 0 || namesData && !e.Searches())
}

// refuseCalibration rejects calibration flags when the format is not calibrated.
func (e *Encoding) refuseCalibration() error {
	const unused = "applies only to nf4, and to awq with at least one stage, a target-kl or a target-size"
	switch {
	case e.Tune > 0:
		return usageErrorf("tune", "applies only to nf4, and to awq with at least one stage")
	case e.Fast:
		return usageErrorf("fast", "applies only to nf4 with --calibrated, and to awq with at least one stage")
	case e.Searches(): // the search reads the calibration data
	case e.Calibration != "":
		return usageErrorf("calibration", unused)
	case e.CalibrationSamples != 0:
		return usageErrorf("calibration-samples", unused)
	}
	return nil
}

// UsesGradients reports whether a normalized encoding is calibrated with a backward pass. That rounding searches the
// range with feedback, and so needs both stages.
func (e Encoding) UsesGradients() bool {
	return !e.Fast && slices.Contains(e.StagesOn(), StageRange) && slices.Contains(e.StagesOn(), StageFeedback)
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
