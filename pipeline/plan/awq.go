package plan

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/tensor"
)

func quantizeAWQ(source *codec.Model, encoding job.Encoding, skipped map[string]bool) (*fates, error) {
	if result, isRepacked, err := repack(source, encoding, skipped); isRepacked {
		return result, err
	}
	config, err := calibratable(source, "AWQ", "--to nf4 and fp8 do not")
	if err != nil {
		return nil, err
	}
	choice, err := chooseLinears(source, skipped)
	if err != nil {
		return nil, err
	}
	var quantized []*codec.Weight
	result := &fates{dtype: source.DType, notes: choice.notes}
	encoding.Layout = cmp.Or(encoding.Layout, job.LayoutCompressedTensors)
	for _, weight := range source.Weights() {
		entry := Entry{Name: weight.Name, From: weight.Format, To: codec.Int4{Layout: encoding.Layout}.Format()}
		if reason := choice.whyDense(weight); reason != "" {
			entry = keep(weight, reason)
		} else {
			quantized = append(quantized, weight)
		}
		result.entries = append(result.entries, entry)
	}
	layout, notes, err := chooseGroups(quantized, encoding)
	if err != nil {
		return nil, err
	}
	dense, err := choice.int4SkipList(layout)
	if err != nil {
		return nil, err
	}
	encoding.GroupSize = layout.GroupSize
	result.encoding, result.quantization = encoding, layout.Config(dense)
	result.blocks, result.blockOf = config.Layers, blockWeights(source, config, choice.quantized)
	result.notes = slices.Concat(result.notes, notes, []string{choice.serving(config).int4Note(layout.GroupSize)})
	return result, choice.suitExperts(result, layout, dense)
}

func (c *linearChoice) int4SkipList(layout codec.Int4) ([]string, error) {
	if layout.Layout == job.LayoutGEMM {
		return c.dense.notConverted(c.quantized)
	}
	return c.dense.ignore(), nil
}

// calibratable returns the config of a model that the forward pass can run. A refusal says who needs that, and what does not.
func calibratable(source *codec.Model, who, instead string) (*model.Spec, error) {
	if source.Checkpoint.Config == nil {
		return nil, job.Refuse("there is no config.json, and %s has to run the model: put one beside a file named model.safetensors", who)
	}
	config, err := model.SpecOf(source)
	if errors.Is(err, model.ErrUnsupported) {
		return nil, job.Refuse("%s has to run the model, but %v; %s", who, err, instead)
	}
	return config, err
}

// groupSizes are those that loaders take, largest first.
var groupSizes = []int{128, 64, 32}

// chooseGroups takes the requested group size, or else the largest that fits every weight.
func chooseGroups(weights []*codec.Weight, encoding job.Encoding) (layout codec.Int4, notes []string, err error) {
	misfit := func(size int) *codec.Weight {
		layout = codec.Int4{Layout: encoding.Layout, GroupSize: size}
		if i := slices.IndexFunc(weights, func(w *codec.Weight) bool { return !layout.Fits(w.Shape) }); i >= 0 {
			return weights[i]
		}
		return nil
	}
	fitting := slices.IndexFunc(groupSizes, func(size int) bool { return misfit(size) == nil })
	if fitting > 0 && encoding.GroupSize == 0 {
		widest := misfit(groupSizes[0])
		notes = append(notes, fmt.Sprintf("%d does not divide the %d inputs of %s, so groups hold %d weights.", groupSizes[0], widest.Shape[1], widest.Name, groupSizes[fitting]))
	}
	size := groupSizes[len(groupSizes)-1]
	if fitting >= 0 {
		size = groupSizes[fitting]
	}
	weight := misfit(cmp.Or(encoding.GroupSize, size))
	if weight == nil {
		return layout, notes, nil
	}
	remedy := "--skip " + strings.TrimSuffix(weight.Name, weightSuffix) + " keeps it dense"
	if fitting >= 0 {
		remedy = fmt.Sprintf("--group-size %d fits", size)
	}
	return layout, nil, weight.Refuse("has shape %v, which the %s layout cannot store in groups of %d; %s", weight.Shape, layout.Layout, layout.GroupSize, remedy)
}

// blockWeights says which block writes each weight that calibration may change: the quantized
// linear layers, and the norms, biases and routers that scales are folded into.
func blockWeights(source *codec.Model, config *model.Spec, quantized map[string]bool) map[string]int {
	blockOf := map[string]int{}
	for layer := range config.Layers {
		routers := map[string]bool{}
		for _, mapping := range config.Mappings(layer) {
			for _, router := range mapping.Routers {
				routers[router.Module+weightSuffix] = true
			}
		}
		for _, parameter := range config.BlockParameters(layer) {
			weight, _ := source.Weight(parameter.Name) // model.SpecOf has found it
			if quantized[weight.Name] || weight.DType != tensor.F64 && (len(weight.Shape) == 1 || routers[weight.Name]) {
				blockOf[weight.Name] = layer
			}
		}
	}
	return blockOf
}
