package format

import (
	"regexp"
	"strings"

	"github.com/requant-project/requant/codec"
)

// vLLM's loader for gpt-oss finds an expert's scales and bias under the projection's name,
// but its packed codes only under the name of vLLM's own parameter.
var (
	vllmExpertCodes = regexp.MustCompile(`^(.*\.experts\.\d+\.)(w13|w2)_weight_packed$`)
	toVLLMCodes     = strings.NewReplacer(
		".gate_up_proj.weight", ".w13_weight_packed", ".down_proj.weight", ".w2_weight_packed")
	vllmProjections = map[string]string{"w13": "gate_up_proj", "w2": "down_proj"}
)

// WithVLLMCodes returns an expert's matrix whose 4-bit integers will be stored under vLLM's name for them.
func WithVLLMCodes(expert *codec.Weight) *codec.Weight {
	view := *expert
	view.CodesName = toVLLMCodes.Replace(expert.Name)
	return &view
}

// HasVLLMCodes reports whether an expert's codes are stored under vLLM's name for them.
func HasVLLMCodes(expert *codec.Weight) bool {
	return vllmExpertCodes.MatchString(expert.Parts[0].Name)
}

// usualCodesName returns the name that compressed-tensors gives a tensor, which differs only for such codes.
func usualCodesName(name string) string {
	if !strings.HasSuffix(name, "_weight_packed") { // which spares most tensors the regular expression
		return name
	}
	if match := vllmExpertCodes.FindStringSubmatch(name); match != nil {
		return match[1] + vllmProjections[match[2]] + packedCodes
	}
	return name
}
