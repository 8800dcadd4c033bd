package plan

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/tensor"
)

func quantizeAWQ(source *codec.Model, encoding job.Encoding, skipped map[string]bool) (*fates, error) {
	if result, isRepacked, err := repack(source, encoding, skipped); isRepacked {
		if err == nil && encoding.Calibration != "" {
			return nil, job.Refuse("it holds 4-bit integers already, which are kept as they are: for --calibration, convert the original model")
		}
		return result, err
	}
	config, err := calibratable(source)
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
	dense := slices.Concat(choice.denseModules, choice.denseFused)
	if layout.Layout == job.LayoutGEMM {
		if err := checkSkipList(dense, choice.quantized); err != nil {
			return nil, err
		}
	}
	encoding.GroupSize = layout.GroupSize
	result.encoding, result.quantization = encoding, layout.Config(dense)
	result.blocks, result.blockOf = config.Layers, blockWeights(source, config, choice.quantized)
	linears := slices.DeleteFunc(config.Linears(), func(l model.Linear) bool { return !choice.quantized[l.Module+weightSuffix] })
	result.notes = slices.Concat(result.notes, notes, []string{servingNote(config, linears, layout.GroupSize)})
	return result, choice.suitExperts(result, layout, dense)
}

// calibratable returns the config of a model that the forward pass can run.
func calibratable(source *codec.Model) (*model.Config, error) {
	if source.Checkpoint.Config == nil {
		return nil, job.Refuse("there is no config.json, and AWQ has to run the model: put one beside a file named model.safetensors")
	}
	config, err := model.ParseConfig(source.Checkpoint.Config)
	if err == nil {
		err = config.Check(source)
	}
	if errors.Is(err, model.ErrUnsupported) {
		return nil, job.Refuse("AWQ has to run the model, but %v; --to nf4 and fp8 do not", err)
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
func blockWeights(source *codec.Model, config *model.Config, quantized map[string]bool) map[string]int {
	blockOf := map[string]int{}
	for layer := range config.Layers {
		routers := map[string]bool{}
		for _, mapping := range config.Mappings(layer) {
			for _, router := range mapping.Routers {
				routers[router.Module+weightSuffix] = true
			}
		}
		for _, parameter := range config.BlockParameters(layer) {
			weight, _ := source.Weight(parameter.Name) // config.Check has found it
			if quantized[weight.Name] || weight.DType != tensor.F64 && (len(weight.Shape) == 1 || routers[weight.Name]) {
				blockOf[weight.Name] = layer
			}
		}
	}
	return blockOf
}

// servingNote says over how many GPUs vLLM can split the layers without cutting a group, and over
// how many the parts also suit its fast kernel, Marlin.
func servingNote(config *model.Config, linears []model.Linear, groupSize int) string {
	var loads, fast []string
	for ranks := 1; ranks <= 16 && ranks <= config.Heads; ranks++ {
		if config.Heads%ranks != 0 || config.KVHeads%ranks != 0 && ranks%config.KVHeads != 0 {
			continue
		}
		canLoad, isFast := true, true
		for _, part := range split(config, linears, ranks) {
			canLoad = canLoad && part.Inputs > 0 && part.Outputs > 0 && part.Inputs%groupSize == 0 && part.Outputs%8 == 0
			// A routed expert's down projection may be half as narrow.
			isFast = isFast && part.Outputs%64 == 0 && (part.Inputs%128 == 0 || part.Role == model.Routed && splitsInputs(part) && part.Inputs%64 == 0)
		}
		if canLoad {
			loads = append(loads, strconv.Itoa(ranks))
		}
		if canLoad && isFast {
			fast = append(fast, strconv.Itoa(ranks))
		}
	}
	note := "The shapes suit vLLM's tensor-parallel sizes: " + cmp.Or(strings.Join(loads, ", "), "none") + ". "
	if len(fast) == 0 {
		return note + "At each, some layers are too narrow or uneven for its fast Marlin kernel."
	}
	return note + "Every layer suits its fast Marlin kernel at: " + strings.Join(fast, ", ") + "."
}

func lastName(linear model.Linear) string {
	return linear.Module[strings.LastIndex(linear.Module, ".")+1:]
}

// splitsInputs reports whether ranks share a layer by its inputs, as they do the last of each branch.
func splitsInputs(linear model.Linear) bool {
	return slices.Contains([]string{"o_proj", "down_proj", "w2"}, lastName(linear))
}

// split returns one rank's part of each layer, with fused layers joined. A width that the ranks do not divide becomes 0.
func split(config *model.Config, linears []model.Linear, ranks int) map[string]model.Linear {
	share := func(width, ranks int) int {
		if width%ranks != 0 {
			return 0
		}
		return width / ranks
	}
	parts := map[string]model.Linear{}
	for _, linear := range linears {
		switch name := lastName(linear); {
		case splitsInputs(linear):
			linear.Inputs = share(linear.Inputs, ranks)
		case name == "k_proj" || name == "v_proj": // a head is repeated, never cut
			linear.Outputs = share(linear.Outputs, min(ranks, config.KVHeads))
		case name != "q_a_proj" && name != "kv_a_proj_with_mqa": // every rank holds these whole
			linear.Outputs = share(linear.Outputs, ranks)
		}
		module := cmp.Or(linear.Fused, linear.Module)
		linear.Outputs += parts[module].Outputs
		parts[module] = linear
	}
	return parts
}
