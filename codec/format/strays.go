package format

import (
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
)

// activationScales end the names of tensors that only a quantized kernel or cache reads.
var activationScales = []string{
	"input_scale", "activation_scale", "input_scale_ub", "qscale_act", "k_scale", "v_scale",
	"q_scale", "kv_scale", "prob_scale", "output_scale", "prob_output_scale", "input_zero_point",
}

func isActivationScale(name string) bool {
	last := name[strings.LastIndex(name, ".")+1:]
	return slices.Contains(activationScales, last) || endsWithAny(last, []string{"_activation_scale", "_proj_input_scale"})
}

// strayParts maps the ends of tensor names to the quantization that they belong to, if no decoder has claimed them.
var strayParts = []struct {
	suffixes []string
	meaning  string
}{
	{[]string{".weight_scale_2", ".weight_global_scale"}, "belongs to NVFP4, which requant cannot read"},
	{[]string{"_proj" + mxfp4Codes}, `holds MXFP4 codes, but config.json does not have the quant_method "mxfp4"`},
	{[]string{"_proj" + mxfp4Scales}, "holds MXFP4 scales, and there are no codes beside it"},
	{[]string{"_weight.blocks"},
		"belongs to gpt-oss's original layout; convert the folder above, which has transformers'"},
	{[]string{".pre_quant_scale"}, "rescales a layer's input at run time, which no output of requant can express"},
	{[]string{packedCodes, "_weight_packed", transposedCodes}, "holds packed codes, " +
		"but no quantization_config in config.json describes them as AWQ, GPTQ or compressed-tensors of their shape"},
	{[]string{packedZeros, packedShape, packedGroups, transposedZeros, gptqGroups},
		"belongs to 4-bit integer codes, and there are none beside it"},
	{[]string{".SCB"}, "belongs to bitsandbytes int8, which requant cannot read"},
	{[]string{".bitsandbytes__fp4"}, "belongs to bitsandbytes FP4, which requant cannot read"},
	{[]string{".W_q"}, "belongs to HQQ, which requant cannot read"},
	{[]string{".q_weight", ".trellis"}, "belongs to ExLlama, which requant cannot read"},
	{[]string{nf4State, codec.WeightSuffix + nf4Absmax, codec.WeightSuffix + nf4NestedAbsmax},
		"belongs to NF4, but its codes or its state are missing"},
}

// refuseStrays keeps pieces of some quantization from being copied as if they were weights.
func refuseStrays(unclaimed []*safetensors.Tensor) error {
	// The tensors that identify a quantization best are looked for first.
	for _, stray := range strayParts {
		for _, stored := range unclaimed {
			if endsWithAny(stored.Name, stray.suffixes) {
				return codec.Refuse(stored, "%s", stray.meaning)
			}
		}
	}
	for _, stored := range unclaimed {
		_, isFloat := codec.FloatDType(stored.DType)
		isMatrix := len(stored.Shape) > 1 && endsWithAny(stored.Name, []string{codec.WeightSuffix, "_proj"})
		switch {
		case isMatrix && stored.DType == safetensors.I8:
			return codec.Refuse(stored, "is a matrix of I8, which holds unpacked int8 or packed FP4; requant reads neither")
		case isMatrix && !isFloat:
			return codec.Refuse(stored, "is a matrix of %s with nothing that says how to decode it", stored.DType)
		}
	}
	for _, stored := range unclaimed {
		_, isFloat := codec.FloatDType(stored.DType)
		switch {
		case endsWithAny(stored.Name, weightScales):
			return codec.Refuse(stored, "is a scale with no quantized weight beside it")
		case !isFloat && strings.HasPrefix(string(stored.DType), "F"):
			return codec.Refuse(stored, "is %s, which requant cannot read", stored.DType)
		}
	}
	return nil
}

var weightScales = []string{"_scale_inv", "weight_scale", "_proj_scale", ".qscale_weight"}

func endsWithAny(name string, suffixes []string) bool {
	return slices.ContainsFunc(suffixes, func(suffix string) bool { return strings.HasSuffix(name, suffix) })
}
