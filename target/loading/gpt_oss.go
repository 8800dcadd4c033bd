package loading

import (
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
)

// IsGPTOSS reports whether a model is a gpt-oss, whose experts both loaders read by rules of their own.
func IsGPTOSS(m *codec.Model) bool {
	var modelType string
	_, _ = m.Checkpoint.Config.Get("model_type", &modelType) // any other value is no gpt-oss
	return modelType == "gpt_oss"
}

const separateExpertsNote = "Neither transformers nor vLLM loads the candidate: gpt-oss's experts are stored apart, " +
	"as llm-compressor saves them, and both would run on other weights. `requant convert --to bf16` fuses them again."

// gptOSSNotLoadedBy names the loaders that do not find a gpt-oss's experts, and has a note if neither does.
func gptOSSNotLoadedBy(candidate *codec.Model, layers []*layer) (loaders, notes []string) {
	apart := slices.DeleteFunc(slices.Clone(layers), func(l *layer) bool {
		return l.kind != expert || len(l.weight.Shape) != 2
	})
	switch {
	case slices.ContainsFunc(apart, func(l *layer) bool { return !format.HasVLLMCodes(l.weight) || hasZeroPoints(l) }):
		return []string{transformers, vLLM}, []string{separateExpertsNote}
	case len(apart) > 0:
		return []string{transformers}, nil
	case candidate.Method == "bitsandbytes":
		return []string{vLLM}, nil
	}
	return nil, nil
}
