package plan

import (
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/quant"
)

func quantizeNF4(model *codec.Model, encoding job.Encoding, skipped map[string]bool) (*fates, error) {
	linears, err := chooseLinears(model, skipped)
	if err != nil {
		return nil, err
	}
	result := &fates{encoding: encoding, dtype: model.DType, notes: linears.notes}
	if err := linears.checkNF4Experts(result); err != nil {
		return nil, err
	}
	for _, weight := range model.Weights() {
		entry := Entry{Name: weight.Name, From: weight.Format, To: codec.FormatNF4}
		if reason := linears.whyDense(weight); reason != "" {
			entry = keep(weight, reason)
		} else if weight.Format == codec.FormatNF4 {
			return nil, job.Refuse("it is NF4 already, and quantizing twice would only add error: convert the original model")
		}
		result.entries = append(result.entries, entry)
	}
	linears.castDenseWeights(model, result.entries)
	dense, err := linears.dense.notConverted(linears.quantized)
	if err != nil {
		return nil, err
	}
	result.quantization = codec.NF4{DoubleQuant: *encoding.DoubleQuant}.Config(model.DType, dense)
	if encoding.Calibrated {
		return result, calibrateNF4(model, linears, result)
	}
	return result, nil
}

// calibrateNF4 gives each decoder block a unit.
func calibrateNF4(source *codec.Model, linears *linearChoice, result *fates) error {
	config, err := calibratable(source, "calibration", "plain NF4 does not")
	if err != nil {
		return err
	}
	for _, weight := range source.Weights() {
		if linears.quantized[weight.Name] && weight.Shape[1]%quant.NF4BlockSize != 0 {
			return weight.Refuse("has %d inputs, and calibrated NF4 needs a multiple of %d; --skip %s keeps it dense, and plain NF4 takes any width",
				weight.Shape[1], quant.NF4BlockSize, strings.TrimSuffix(weight.Name, weightSuffix))
		}
	}
	result.blocks, result.blockOf = config.Layers, blockWeights(source, config, linears.quantized)
	return nil
}
