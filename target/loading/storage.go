package loading

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/formats/safetensors"
)

// storageFault names the first quantized layer whose tensors are not those that the config makes loaders expect.
func storageFault(candidate *codec.Model, config *settings, layers []*layer) string {
	check := storageCheck{candidate, config, map[string]*list{}}
	for name, group := range config.Groups {
		check.targets[name] = compressedList(name, group.Targets)
	}
	for _, l := range layers {
		if !l.isPacked() {
			continue
		}
		if fault := check.layer(l); fault != "" {
			return l.path + " " + fault
		}
	}
	return ""
}

// storageCheck's methods return the rest of a sentence that starts with a layer's path, or "".
type storageCheck struct {
	model  *codec.Model
	config *settings
	// targets holds each of config_groups' targets, by the group's name.
	targets map[string]*list
}

func (c storageCheck) layer(l *layer) string {
	weight, method := l.weight, c.model.Method
	switch {
	case weight.Format == format.NameNF4:
		if method != "bitsandbytes" {
			return "" // the gate reports that
		}
		return c.bitsandbytes(weight)
	case method == "compressed-tensors":
		return c.compressed(l)
	case format.IsInt4(weight):
		return c.int4(weight)
	case method == "fp8":
		return c.fp8(l)
	case method == "fbgemm_fp8":
		return cmp.Or(scaleName(weight, "weight_scale"), scaleShape(weight, "fbgemm_fp8", 1, -1))
	case method == "modelopt":
		return c.modelOpt(l)
	case weight.Format == format.NameMXFP4, method == "mxfp8", method == "" && isMistralNative(c.model):
		return ""
	}
	return "is FP8, but config.json has no quantization_config for FP8, so loaders would drop its scale"
}

// torchNames are the dtypes in which bitsandbytes can store codes.
var torchNames = map[safetensors.DType]string{
	safetensors.U8: "uint8", safetensors.I8: "int8", safetensors.F16: "float16", safetensors.BF16: "bfloat16",
	safetensors.F32: "float32", safetensors.F64: "float64",
}

func (c storageCheck) bitsandbytes(weight *codec.Weight) string {
	switch stored := torchNames[weight.Parts[0].DType]; {
	case c.config.LoadIn8Bit:
		return "is NF4, but quantization_config sets load_in_8bit"
	case !c.config.LoadIn4Bit:
		return "is NF4, but quantization_config does not set load_in_4bit"
	case c.config.QuantType != format.NameNF4:
		return fmt.Sprintf("is NF4, but bnb_4bit_quant_type is %q", c.config.QuantType)
	case c.config.QuantStorage != stored:
		return fmt.Sprintf("stores its codes as %s, but bnb_4bit_quant_storage is %q", stored, c.config.QuantStorage)
	case !slices.Contains([]string{"bfloat16", "float16", "float32", "float", "half"}, c.config.ComputeDType):
		return fmt.Sprintf("cannot be computed in %q, which is the bnb_4bit_compute_dtype", c.config.ComputeDType)
	}
	return ""
}

func (c storageCheck) int4(weight *codec.Weight) string {
	switch {
	case weight.Format == format.NameGEMM && c.config.ZeroPoint != nil && !*c.config.ZeroPoint &&
		c.model.Method == "awq":
		return "has zero points, but zero_point is false in quantization_config"
	case format.HasActOrder(weight) && !c.config.ActOrder && c.model.Method == "gptq":
		return "has its groups in activation order, but desc_act is not set, so loaders would ignore its g_idx"
	}
	return ""
}

func (c storageCheck) fp8(l *layer) string {
	switch strings.ToLower(c.config.ActivationScheme) {
	case "static":
		if fault := c.inputScale(l, `activation_scheme is "static"`); fault != "" {
			return fault
		}
	case "dynamic", "":
	default:
		return fmt.Sprintf("cannot be loaded with the activation_scheme %q", c.config.ActivationScheme)
	}
	if block := c.config.BlockSize; len(block) == 2 {
		return cmp.Or(scaleName(l.weight, "weight_scale_inv", "scale"),
			scaleShape(l.weight, "weight_block_size", block[0], block[1]))
	}
	// transformers looks for the first name, and vLLM for the second.
	return cmp.Or(scaleName(l.weight, "weight_scale_inv", "weight_scale"),
		scaleShape(l.weight, "fp8 without weight_block_size", -1, -1))
}

func (c storageCheck) modelOpt(l *layer) string {
	switch algorithm := c.config.algorithm(); algorithm {
	case "FP8":
		return cmp.Or(scaleName(l.weight, "weight_scale"), scaleShape(l.weight, "quant_algo FP8", -1, -1),
			c.inputScale(l, "quant_algo is FP8"))
	case "FP8_PER_CHANNEL_PER_TOKEN":
		return cmp.Or(scaleName(l.weight, "weight_scale"), scaleShape(l.weight, "quant_algo "+algorithm, 1, -1))
	}
	return ""
}

// compressed wants a layer to fit one of the groups that may apply to it.
func (c storageCheck) compressed(l *layer) (fault string) {
	// Early releases of llm-compressor wrote "frozen".
	if status := c.config.Status; status != "compressed" && status != "frozen" {
		return fmt.Sprintf(`is quantized, but quantization_status is %q, so transformers would look for a dense weight`,
			cmp.Or(status, "initialized"))
	}
	for _, name := range c.groupsOf(l) {
		if fault = c.fitsGroup(l, c.config.Groups[name]); fault == "" {
			break
		}
	}
	return fault
}

// groupsOf prefers a group that names a layer to one that names its class, as loaders do.
func (c storageCheck) groupsOf(l *layer) []string {
	all := slices.Sorted(maps.Keys(c.config.Groups))
	all = slices.DeleteFunc(all, func(name string) bool { return c.config.Groups[name].Weights == nil })
	for _, paths := range [][]string{inVLLM(l), {"Linear"}} {
		matching := slices.DeleteFunc(slices.Clone(all), func(name string) bool {
			_, found := c.targets[name].matchAny(paths)
			return !found
		})
		if len(matching) > 0 {
			return matching
		}
	}
	return all
}

func (c storageCheck) fitsGroup(l *layer, group group) string {
	weight, scheme := l.weight, group.Weights
	numbers, formats := "float", []string{"float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision"}
	size := weight.Traits().GroupSize
	if size > 0 {
		numbers, formats = "int", []string{"pack-quantized", "mixed-precision"}
	}
	switch named := cmp.Or(group.Format, c.config.Format, "dense"); {
	case scheme.Type != numbers || scheme.Bits != weight.CodeBits():
		return fmt.Sprintf("is %s, but config_groups gives it %s%d", weight.Format, scheme.Type, scheme.Bits)
	case !slices.Contains(formats, named):
		return fmt.Sprintf("is %s, but the format in quantization_config is %q", weight.Format, named)
	case scheme.isDynamic():
		return "has stored scales, but config_groups says that its weights are dynamic"
	case group.Inputs != nil && !group.Inputs.isDynamic():
		if fault := c.inputScale(l, "its input_activations are not dynamic"); fault != "" {
			return fault
		}
	}
	rows, columns := scheme.block()
	strategy := fmt.Sprintf("the strategy %q", scheme.Strategy)
	if size == 0 {
		return cmp.Or(scaleName(weight, "weight_scale"), scaleShape(weight, strategy, rows, columns))
	}
	switch {
	case rows != 1 || count(weight.Shape[1], size) != count(weight.Shape[1], columns):
		return fmt.Sprintf("has groups of %d, which %s with the group_size %d does not give",
			size, strategy, scheme.GroupSize)
	case format.HasActOrder(weight) &&
		scheme.ActOrder != true && scheme.ActOrder != "group" && scheme.ActOrder != "dynamic":
		return `has its groups in activation order, but its actorder is not "group", ` +
			`so loaders would ignore its weight_g_idx`
	}
	return ""
}

// block returns the rows and columns that share a scale. -1 stands for all of them.
func (s *scheme) block() (rows, columns int) {
	switch {
	case s.Strategy == "block" && len(s.Block) == 2:
		return s.Block[0], s.Block[1]
	case s.Strategy == "channel":
		return 1, -1
	case s.Strategy == "group", s.Strategy == "" && s.GroupSize != 0:
		return 1, s.GroupSize
	}
	return -1, -1
}

// count says how many blocks cover an axis.
func count(length, block int) int {
	if block < 1 {
		return 1
	}
	return (length + block - 1) / block
}

// inputScale wants the tensor that static activation scales need. A stack of experts has no agreed name for it.
func (c storageCheck) inputScale(l *layer, because string) string {
	for _, name := range []string{".input_scale", ".activation_scale", ".qscale_act"} {
		stored := strings.TrimSuffix(l.weight.Parts[0].Name, "_packed")
		_, found := c.model.Checkpoint.Tensor(strings.TrimSuffix(stored, ".weight") + name)
		if found || len(l.weight.Shape) != 2 {
			return ""
		}
	}
	return "has no input_scale, which loaders look for because " + because
}

// scaleName wants an FP8 matrix's scale to have one of the names that loaders look for.
func scaleName(weight *codec.Weight, names ...string) string {
	stored := weight.Parts[1].Name
	if len(weight.Shape) != 2 || slices.Contains(names, stored[strings.LastIndexByte(stored, '.')+1:]) {
		return ""
	}
	return fmt.Sprintf("has its scale in %s, but loaders of this quant_method look for %s", stored, names[0])
}

// scaleShape wants an FP8 matrix to have one scale for each block of rows by columns.
func scaleShape(weight *codec.Weight, setting string, rows, columns int) string {
	if len(weight.Shape) != 2 {
		return ""
	}
	scale, wanted := weight.Parts[1], count(weight.Shape[0], rows)*count(weight.Shape[1], columns)
	if scale.Elements() == wanted {
		return ""
	}
	return fmt.Sprintf("has scales of shape %v, but %s calls for %d of them", scale.Shape, setting, wanted)
}
