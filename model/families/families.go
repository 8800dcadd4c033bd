// Package families turns a config.json into a parts.Spec. Each model_type is one file, and one line in the list here.
package families

import (
	"errors"

	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/model/parts"
)

var families = map[string]family{
	"deepseek_v3":       deepSeekV3,
	"deepseek_v32":      deepSeekV32,
	"gemma2":            gemma2,
	"gemma3_text":       gemma3,
	"gemma4_text":       gemma4,
	"glm4_moe":          glm4MoE,
	"glm4_moe_lite":     glm4MoELite,
	"glm_moe_dsa":       glmMoEDSA,
	"granite":           granite,
	"kimi_k2":           deepSeekV3,
	"gpt_oss":           gptOSS,
	"llama":             llama,
	"minimax_m2":        miniMaxM2,
	"ministral3":        ministral3,
	"mistral":           mistral,
	"mixtral":           mixtral,
	"muse_glimmer_text": museGlimmer,
	"nemotron_h":        nemotronH,
	"olmo2":             olmo2,
	"olmo3":             olmo3,
	"phi3":              phi3,
	"qwen2":             qwen2,
	"qwen3":             qwen3,
	"qwen3_5_moe_text":  qwen35MoE,
	"qwen3_5_text":      qwen35,
	"qwen3_moe":         qwen3MoE,
	"qwen3_next":        qwen3Next,
	"smollm3":           smolLM3,

	"gemma4_unified_text": gemma4Unified,
	"qwen2_5_vl_text":     qwen2VL,
	"qwen2_vl_text":       qwen2VL,
	"qwen3_vl_moe_text":   qwen3VLMoE,
	"qwen3_vl_text":       qwen3VL,
}

// ErrUnsupported marks a model that may be sound, but whose mathematics is not implemented.
var ErrUnsupported = errors.New("the forward pass does not support")

type family struct {
	// defaults are what transformers assumes for keys that are absent. A null is not absent: it turns a default off.
	defaults map[string]any
	// spec reads the family's own keys, and assembles the model. c holds the sizes, which have been checked.
	spec func(k *keys, c *parts.Config) *parts.Spec
	// perLayerConfig says that spec reads per_layer_config.
	perLayerConfig bool
	// fusedExperts is set if transformers may save a block's experts as gate_up_proj and down_proj. It holds the
	// names of experts that are stored apart, and expertLayout whatever else is not as usual.
	fusedExperts *parts.MLPNames
	expertLayout view.ExpertLayout
}

// Parse reads a config as transformers 4 or 5 writes it. An architecture or a setting
// that the forward pass lacks gives ErrUnsupported, and a senseless value a refusal.
func Parse(config *checkpoint.Config) (*parts.Spec, error) {
	decoder, err := decoderConfig(config)
	if err != nil {
		return nil, err
	}
	modelType := typeOf(decoder)
	family, known := families[modelType]
	if modelType == "" {
		return nil, unsupported("a checkpoint without a model_type in %s", checkpoint.ConfigName)
	} else if !known {
		return nil, unsupported("model_type %q", modelType)
	}
	task, err := taskOf(config)
	if err != nil {
		return nil, err
	}
	k := newKeys(decoder, family.defaults)
	k.checkAttention(family)
	sizes := k.sizes(modelType)
	if k.err != nil {
		return nil, k.err
	}
	spec := family.spec(k, sizes)
	if k.err != nil {
		return nil, k.err
	}
	spec.Task, spec.Wrapped = task, decoder != config
	return spec, nil
}

// FusedExperts returns the layout of a model's fused experts, or nil if its family is not known to fuse them.
func FusedExperts(config *checkpoint.Config) *view.ExpertLayout {
	decoder, _ := decoderConfig(config) // Parse reports a config that makes no sense
	return families[typeOf(decoder)].fusedLayout()
}

// typeOf returns a config's model_type, or "" if it has none.
func typeOf(config *checkpoint.Config) (modelType string) {
	_, _ = config.Get("model_type", &modelType) // decoderConfig reports a value that is not a string
	return modelType
}

// checkAttention reports the settings that transformers applies to any family's attention.
func (k *keys) checkAttention(f family) {
	switch {
	case !get(k, "is_causal", true):
		k.unsupported("attention that is not causal (is_causal)")
	case !f.perLayerConfig && len(get[map[string]any](k, "per_layer_config", nil)) > 0:
		k.unsupported("per_layer_config")
	}
}
