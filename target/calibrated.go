package target

import (
	"errors"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/tensor"
)

// calibratable returns the spec of a model that the forward pass can run.
// A refusal says who needs that, and what does not.
func calibratable(r Request, who, instead string) (*model.Spec, error) {
	if r.Source.Checkpoint.Config == nil {
		return nil, job.Refuse("there is no config.json, and %s has to run the model: "+
			"put one beside a file named model.safetensors", who)
	}
	spec, err := r.Spec()
	if errors.Is(err, model.ErrUnsupported) {
		return nil, job.Refuse("%s has to run the model, but %v; %s", who, err, instead)
	}
	return spec, err
}

// blockWeights says which block writes each weight that calibration may change: the quantized
// linear layers, and the norms, biases and routers that scales are folded into.
func blockWeights(source *codec.Model, spec *model.Spec, quantized map[string]bool) map[string]int {
	blockOf := map[string]int{}
	for layer := range spec.Layers {
		routers := map[string]bool{}
		for _, mapping := range spec.Mappings(layer) {
			for _, router := range mapping.Routers {
				routers[router.Module+codec.WeightSuffix] = true
			}
		}
		for _, parameter := range spec.BlockParameters(layer) {
			weight, found := source.Weight(parameter.Name)
			if !found { // an expert that stays fused
				continue
			}
			takesFolds := weight.DType != tensor.F64 && (len(weight.Shape) == 1 || routers[weight.Name])
			if quantized[weight.Name] || takesFolds {
				blockOf[weight.Name] = layer
			}
		}
	}
	return blockOf
}
