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
	if !slices.ContainsFunc(model.Weights(), isInt4) {
		return nil, false, nil
	}
	// What the source left dense stays so.
	dense := map[string]bool{}
	for _, weight := range model.Weights() {
		dense[weight.Name] = skipped[weight.Name] || !isInt4(weight)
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
	symmetric := layout.Layout != job.LayoutGEMM && !slices.ContainsFunc(moved, func(w *codec.Weight) bool { return !w.IsSymmetricInt4() })
	if err := linears.describeRepacked(result, layout, symmetric); err != nil {
		return nil, true, err
	}
	for _, weight := range model.Weights() {
		entry := Entry{Name: weight.Name, From: weight.Format, To: layout.Format(), Symmetric: symmetric}
		if !weight.IsPacked() {
			entry = keep(weight, "is dense in the source")
		} else if reason := linears.whyDense(weight); reason != "" {
			entry = keep(weight, reason)
		}
		result.entries = append(result.entries, entry)
	}
	result.notes = append(result.notes, "The source holds 4-bit integers already, so every code, scale and zero point is kept and nothing is calibrated.")
	if scale := layout.ScaleDType(moved[0]); scale != model.DType {
		result.notes = append(result.notes, fmt.Sprintf("The scales are %v and the model's dtype is %v. A loader that computes in %[2]v converts them.", scale, model.DType))
	}
	return result, true, linears.checkExperts(result, "4-bit integers with zero points", "--to awq on the original model")
}

// describeRepacked sets the quantization_config, and holds back an output that loaders would misread.
func (c *linearChoice) describeRepacked(result *fates, layout codec.Int4, symmetric bool) error {
	dense := slices.Concat(c.denseModules, c.denseFused)
	if symmetric {
		result.quantization = codec.SymmetricInt4{Int4: layout}.Config(dense)
		return nil
	}
	result.quantization = layout.Config(dense)
	if layout.Layout == job.LayoutGEMM {
		if err := checkSkipList(dense, c.quantized); err != nil {
			return err
		}
	}
	return c.checkExperts(result, "4-bit integers with zero points", "the original model")
}

func isInt4(weight *codec.Weight) bool {
	size, _ := weight.Int4Groups()
	return size > 0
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
