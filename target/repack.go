package target

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/tensor"
)

// chooseRepacking is AWQ's choice for a source that holds 4-bit integers already: its codes move into the layout
// unchanged, with no calibration.
func chooseRepacking(r Request) (*Choice, error) {
	if flag := calibrationFlag(r.Options); flag != "" {
		return nil, job.Refuse("it holds 4-bit integers already, which are kept as they are: "+
			"for %s, convert the original model", flag)
	}
	r.Options.AWQStages, r.Options.CalibrationSamples = job.NoStages, 0
	// What the source left dense stays so.
	dense := map[string]bool{}
	for _, weight := range r.Source.Weights() {
		dense[weight.Name] = r.Skipped[weight.Name] || !format.IsInt4(weight)
	}
	r.Skipped = dense
	linears, err := chooseLinears(r)
	if err != nil {
		return nil, err
	}
	moved := linears.weights
	isSourceSymmetric := !slices.ContainsFunc(moved, func(w *codec.Weight) bool { return !format.IsSymmetricInt4(w) })
	layout := format.Int4{
		Layout: r.Options.Layout, GroupSize: cmp.Or(r.Options.GroupSize, largestGroup(moved)),
		Symmetric: isSourceSymmetric && r.Options.Layout != job.LayoutGEMM,
	}
	if err := checkRepacking(moved, layout); err != nil {
		return nil, err
	}
	choice := linears.newChoice(r)
	choice.Except = func(weight *codec.Weight) (codec.Format, string) {
		if !format.IsInt4(weight) {
			return Unquantized(weight), "is not 4-bit in the source"
		}
		return linears.except(weight)
	}
	if err := linears.describeInt4(choice, layout); err != nil {
		return nil, err
	}
	if !layout.Symmetric {
		instead := "--to awq on the original model"
		if isSourceSymmetric {
			instead = "--layout " + job.LayoutCompressedTensors
		}
		if err := linears.checkExperts(choice, "4-bit integers with zero points", instead); err != nil {
			return nil, err
		}
	}
	choice.note("The source holds 4-bit integers already, " +
		"so every code, scale and zero point is kept and nothing is calibrated.")
	if scale := layout.ScaleDType(moved[0]); scale != r.Source.DType {
		choice.note(fmt.Sprintf("The scales are %v and the model's dtype is %v. "+
			"A loader that computes in %[2]v converts them.", scale, r.Source.DType))
	}
	return choice, nil
}

// calibrationFlag names an option that asks for other than the default calibration, or gives "".
func calibrationFlag(encoding job.Encoding) string {
	switch stages := len(encoding.StagesOn()); {
	case encoding.Tune > 0:
		return "--tune"
	case encoding.Calibration != "":
		return "--calibration"
	case encoding.CalibrationSamples != 0 && encoding.CalibrationSamples != job.DefaultCalibrationSamples:
		return "--calibration-samples"
	case stages != 0 && stages != len(job.Stages):
		return "--awq-stages"
	case encoding.Fast:
		return "--fast"
	case encoding.Searches():
		return encoding.TargetFlag()
	}
	return ""
}

// largestGroup returns the largest size that loaders take and that every weight's groups can be cut into.
func largestGroup(weights []*codec.Weight) int {
	const smallest, largest = 32, 128
	chosen := largest
	for _, weight := range weights {
		size := weight.Traits().GroupSize
		for chosen > smallest && (size%chosen != 0 || weight.Shape[1]%chosen != 0) {
			chosen /= 2
		}
	}
	return chosen
}

func checkRepacking(weights []*codec.Weight, layout format.Int4) error {
	const afresh = "to quantize afresh, convert the original model"
	changes := false
	for _, weight := range weights {
		size := weight.Traits().GroupSize
		switch {
		case format.HasActOrder(weight):
			return weight.Refuse("has its groups in activation order, which AWQ cannot express; %s", afresh)
		case size%layout.GroupSize != 0:
			return weight.Refuse("has groups of %d, which cannot be cut into groups of %d; %s",
				size, layout.GroupSize, afresh)
		case !layout.Fits(weight.Shape):
			return weight.Refuse("has shape %v, which the %s layout cannot store in groups of %d; "+
				"--skip %s keeps it dense",
				weight.Shape, layout.Layout, layout.GroupSize, strings.TrimSuffix(weight.Name, codec.WeightSuffix))
		case weight.DType == tensor.F32 && layout.ScaleDType(weight) != tensor.F32:
			return weight.Refuse("has F32 scales, which the %s layout would have to round to F16; %s",
				layout.Layout, afresh)
		}
		changes = changes || weight.Format != layout.Name() || size != layout.GroupSize
	}
	if !changes {
		return job.Refuse("it is in the %s layout already; --layout names another", layout.Layout)
	}
	return nil
}
