package codec

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
)

// quantization is what decoding needs from a source's quantization_config.
type quantization struct {
	Method string
	// Blocks are the FP8 block sizes that the config names.
	Blocks [][]int
}

// quantizationConfig holds the keys of every producer that requant reads.
type quantizationConfig struct {
	Method          string `json:"quant_method"`
	WeightBlockSize []int  `json:"weight_block_size"`
	Algorithm       string `json:"quant_algo"`
	Format          string `json:"format"`
	Groups          map[string]struct {
		Weights struct {
			Type           string `json:"type"`
			Bits           int    `json:"num_bits"`
			GroupSize      int    `json:"group_size"`
			BlockStructure []int  `json:"block_structure"`
		} `json:"weights"`
	} `json:"config_groups"`
	Transforms map[string]any `json:"transform_config"`
}

func readQuantization(source *checkpoint.Checkpoint) (quantization, error) {
	if source.Config == nil {
		return quantization{}, nil
	}
	path := filepath.Join(source.Dir, checkpoint.ConfigName)
	var config quantizationConfig
	found, err := source.Config.Get(quantizationKey, &config)
	if err != nil {
		return quantization{}, job.Refuse("%s: %v", path, err)
	}
	if !found {
		return quantization{}, nil
	}
	settings := quantization{Method: strings.ToLower(config.Method)}
	unknown := func(what string) error {
		return job.Refuse("%s: the model is quantized with %s, which requant cannot read; it reads FP8 and bitsandbytes NF4", path, what)
	}
	switch settings.Method {
	case "fp8", "fbgemm_fp8", "bitsandbytes":
		if config.WeightBlockSize != nil {
			settings.Blocks = [][]int{config.WeightBlockSize}
		}
	case "mxfp8":
		settings.Blocks = [][]int{{1, 32}}
	case "modelopt":
		if !strings.HasPrefix(strings.ToUpper(config.Algorithm), "FP8") {
			return settings, unknown("modelopt " + config.Algorithm)
		}
		if strings.EqualFold(config.Algorithm, "FP8_PB_WO") {
			settings.Blocks = [][]int{{128, 128}}
		}
	case "compressed-tensors":
		if len(config.Transforms) > 0 {
			return settings, unknown("compressed-tensors transforms")
		}
		for _, name := range slices.Sorted(maps.Keys(config.Groups)) {
			switch weights := config.Groups[name].Weights; {
			case weights.Type != "float" || weights.Bits != 8:
				return settings, unknown("compressed-tensors " + config.Format)
			case weights.BlockStructure != nil:
				settings.Blocks = append(settings.Blocks, weights.BlockStructure)
			case weights.GroupSize > 0:
				settings.Blocks = append(settings.Blocks, []int{1, weights.GroupSize})
			}
		}
	case "":
		return settings, unknown("a quantization_config that names no quant_method")
	default:
		return settings, unknown(config.Method)
	}
	return settings, nil
}

// strayParts maps the ends of tensor names to what they give away, when no decoder has claimed them.
var strayParts = []struct{ suffix, meaning string }{
	{"_scale_inv", "is a scale with no FP8 weight beside it"},
	{".weight_scale", "is a scale with no FP8 weight beside it"},
	{".qscale_weight", "is a scale with no FP8 weight beside it"},
	{".weight_scale_2", "belongs to NVFP4, which requant cannot read"},
	{".weight_zero_point", "belongs to an asymmetric quantization, which requant cannot read"},
	{".weight_packed", "belongs to packed compressed-tensors, which requant cannot read"},
	{".qweight", "belongs to AWQ or GPTQ, which requant cannot read"},
	{".SCB", "belongs to bitsandbytes int8, which requant cannot read"},
	{".bitsandbytes__fp4", "belongs to bitsandbytes FP4, which requant cannot read"},
	{nf4State, "is an NF4 state with no codes beside it"},
}

// refuseQuantizedPart keeps a piece of some quantization from being copied as if it were a weight.
func refuseQuantizedPart(stored *safetensors.Tensor) error {
	for _, stray := range strayParts {
		if strings.HasSuffix(stored.Name, stray.suffix) {
			return refuse(stored, "%s", stray.meaning)
		}
	}
	_, isFloat := floatDTypes[stored.DType]
	switch {
	case !isFloat && strings.HasPrefix(string(stored.DType), "F"):
		return refuse(stored, "is %s, which requant cannot read", stored.DType)
	case !isFloat && strings.HasSuffix(stored.Name, ".weight") && len(stored.Shape) > 1:
		return refuse(stored, "is a matrix of %s with nothing that says how to decode it", stored.DType)
	}
	return nil
}

// DescribesQuantization reports whether a file of a model folder would make a loader expect the source's format.
func DescribesQuantization(path string) bool {
	return slices.Contains([]string{"hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json"}, path)
}
