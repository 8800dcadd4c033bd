package plan

import (
	"regexp"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/loading"
	"github.com/requant-project/requant/tensor"
)

var castTargets = map[string]tensor.DType{job.ToBF16: tensor.BF16, job.ToF16: tensor.F16, job.ToF32: tensor.F32}

// fates is what a target format makes of a model.
type fates struct {
	// entries are in the order of the model's weights.
	entries []Entry
	// encoding is the request's, with whatever it left open chosen.
	encoding job.Encoding
	// dtype and quantization are what the output's config says.
	dtype        tensor.DType
	quantization any
	notes        []string
	// blocks counts the decoder blocks that are calibrated, and blockOf gives the one that writes a weight, if any does.
	blocks  int
	blockOf map[string]int
}

const reasonSkipped = "matches --skip"

func decide(model *codec.Model, encoding job.Encoding) (*fates, error) {
	if named := loading.StaleFileName(model.Checkpoint); named != "" {
		return nil, job.Refuse("transformers_weights in config.json names %s, and there is no such file: "+
			"restore it, or delete that key if the weights that are there are the right ones", named)
	}
	skipped, err := matchSkips(model, encoding.Skip)
	if err != nil {
		return nil, err
	}
	if dtype, isCast := castTargets[encoding.To]; isCast {
		return cast(model, encoding, dtype, skipped), nil
	}
	quantize := quantizeNF4
	switch encoding.To {
	case job.ToFP8:
		quantize = quantizeFP8
	case job.ToAWQ:
		quantize = quantizeAWQ
	}
	result, err := quantize(model, encoding, skipped)
	if err != nil {
		return nil, err
	}
	return result, checkLoadable(model, result.method())
}

// method returns the output's quant_method.
func (f *fates) method() string {
	settings, _ := f.quantization.(map[string]any)
	method, _ := settings["quant_method"].(string)
	return method
}

// matchSkips returns the names of the weights that the patterns match.
func matchSkips(model *codec.Model, patterns []string) (map[string]bool, error) {
	skipped := map[string]bool{}
	for _, pattern := range patterns {
		matcher, err := job.CompileSkip(pattern)
		if err != nil {
			return nil, err
		}
		matched := false
		for _, weight := range model.Weights() {
			if matcher.MatchString(weight.Name) {
				skipped[weight.Name], matched = true, true
			}
		}
		if !matched {
			return nil, job.Refuse("--skip %q matches no tensor; `requant inspect --tensors` lists their names", pattern)
		}
	}
	return skipped, nil
}

// needsF32 matches the small tensors that models keep in F32 whatever their dtype:
// routing biases, rotary frequencies and state-space time constants.
var needsF32 = regexp.MustCompile(`(^|\.)(e_score_correction_bias|expert_bias|inv_freq|A_log|dt_bias)$`)

func cast(model *codec.Model, encoding job.Encoding, dtype tensor.DType, skipped map[string]bool) *fates {
	result := &fates{encoding: encoding, dtype: dtype}
	for _, weight := range model.Weights() {
		entry := Entry{Name: weight.Name, From: weight.Format, To: codec.Dense{DType: dtype}.Format()}
		switch {
		case !weight.IsFloat():
			entry = keep(weight, "is not a float")
		case skipped[weight.Name]:
			entry = keep(weight, reasonSkipped)
		case weight.DType == tensor.F32 && dtype != tensor.F32 && needsF32.MatchString(weight.Name):
			entry = keep(weight, "needs full precision")
		}
		result.entries = append(result.entries, entry)
	}
	if dtype == tensor.F16 && slices.ContainsFunc(model.Weights(), func(w *codec.Weight) bool { return w.IsFloat() && w.DType == tensor.BF16 }) {
		result.notes = append(result.notes, "F16 has a narrower range than BF16. The weights are checked to fit; activations in an F16 engine may still overflow.")
	}
	return result
}

// keep leaves a weight as it is or, if it is quantized, as a loader would decode it.
func keep(weight *codec.Weight, reason string) Entry {
	entry := Entry{Name: weight.Name, From: weight.Format, To: weight.Format, Reason: reason}
	if weight.IsPacked() {
		entry.To = codec.Dense{DType: weight.DType}.Format()
	}
	return entry
}
