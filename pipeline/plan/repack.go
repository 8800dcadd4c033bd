package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/tensor"
)

// repack plans AWQ for a source that holds 4-bit integers already: its codes move into the layout
// unchanged, with no calibration. It reports false for any other source.
func repack(model *codec.Model, encoding job.Encoding, skipped map[string]bool) (*fates, bool, error) {
	if !slices.ContainsFunc(model.Weights(), (*codec.Weight).IsInt4) {
		return nil, false, nil
	}
	if flag := calibrationFlag(encoding); flag != "" {
		return nil, true, job.Refuse("it holds 4-bit integers already, which are kept as they are: for %s, convert the original model", flag)
	}
	encoding.AWQStages, encoding.CalibrationSamples = job.NoStages, 0
	// What the source left dense stays so.
	dense := map[string]bool{}
	for _, weight := range model.Weights() {
		dense[weight.Name] = skipped[weight.Name] || !weight.IsInt4()
	}
	linears, err := chooseLinears(model, dense)
	if err != nil {
		return nil, true, err
	}
	moved := slices.DeleteFunc(slices.Clone(model.Weights()), func(w *codec.Weight) bool { return !linears.quantized[w.Name] })
	layout := codec.Int4{Layout: cmp.Or(encoding.Layout, job.LayoutCompressedTensors), GroupSize: cmp.Or(encoding.GroupSize, largestGroup(moved))}
	if err := checkRepacking(moved, layout); err != nil {
		return nil, true, err
	}
	encoding.Layout, encoding.GroupSize = layout.Layout, layout.GroupSize
	result := &fates{encoding: encoding, dtype: model.DType, notes: linears.notes}
	isSourceSymmetric := !slices.ContainsFunc(moved, func(w *codec.Weight) bool { return !w.IsSymmetricInt4() })
	symmetric, err := linears.describeRepacked(result, layout, isSourceSymmetric)
	if err != nil {
		return nil, true, err
	}
	for _, weight := range model.Weights() {
		entry := Entry{Name: weight.Name, From: weight.Format, To: layout.Format(), Symmetric: symmetric}
		if !weight.IsInt4() {
			entry = keep(weight, "is not 4-bit in the source")
		} else if reason := linears.whyDense(weight); reason != "" {
			entry = keep(weight, reason)
		}
		result.entries = append(result.entries, entry)
	}
	result.notes = append(result.notes, "The source holds 4-bit integers already, so every code, scale and zero point is kept and nothing is calibrated.")
	if scale := layout.ScaleDType(moved[0]); scale != model.DType {
		result.notes = append(result.notes, fmt.Sprintf("The scales are %v and the model's dtype is %v. A loader that computes in %[2]v converts them.", scale, model.DType))
	}
	return result, true, nil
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
	}
	return ""
}

// describeRepacked sets the quantization_config, and holds back an output that loaders would misread.
// It reports whether the output stores no zero points.
func (c *linearChoice) describeRepacked(result *fates, layout codec.Int4, isSourceSymmetric bool) (symmetric bool, err error) {
	if err := c.checkDenseExperts(result, layout); err != nil {
		return false, err
	}
	dense, err := c.int4SkipList(layout)
	if err != nil {
		return false, err
	}
	if isSourceSymmetric && layout.Layout != job.LayoutGEMM {
		result.quantization = codec.SymmetricInt4{Int4: layout}.Config(dense)
		return true, nil
	}
	result.quantization = layout.Config(dense)
	instead := "--to awq on the original model"
	if isSourceSymmetric {
		instead = "--layout " + job.LayoutCompressedTensors
	}
	return false, c.checkExperts(result, "4-bit integers with zero points", instead)
}

// largestGroup returns the largest size that loaders take and that every weight's groups can be cut into.
func largestGroup(weights []*codec.Weight) int {
	const smallest, largest = 32, 128
	chosen := largest
	for _, weight := range weights {
		size, _ := weight.Int4Groups()
		for chosen > smallest && (size%chosen != 0 || weight.Shape[1]%chosen != 0) {
			chosen /= 2
		}
	}
	return chosen
}

func checkRepacking(weights []*codec.Weight, layout codec.Int4) error {
	const afresh = "to quantize afresh, convert the original model"
	changes := false
	for _, weight := range weights {
		size, inOrder := weight.Int4Groups()
		switch {
		case !inOrder:
			return weight.Refuse("has its groups in activation order, which AWQ cannot express; %s", afresh)
		case size%layout.GroupSize != 0:
			return weight.Refuse("has groups of %d, which cannot be cut into groups of %d; %s", size, layout.GroupSize, afresh)
		case !layout.Fits(weight.Shape):
			return weight.Refuse("has shape %v, which the %s layout cannot store in groups of %d; --skip %s keeps it dense",
				weight.Shape, layout.Layout, layout.GroupSize, strings.TrimSuffix(weight.Name, weightSuffix))
		case weight.DType == tensor.F32 && layout.ScaleDType(weight) != tensor.F32:
			return weight.Refuse("has F32 scales, which the %s layout would have to round to F16; %s", layout.Layout, afresh)
		}
		changes = changes || weight.Format != layout.Format() || size != layout.GroupSize
	}
	if !changes {
		return job.Refuse("it is in the %s layout already; --layout names another", layout.Layout)
	}
	return nil
}
