package loading

import (
	"cmp"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/model"
)

// architecture is what a config tells of the modules that transformers builds.
type architecture struct {
	class  string
	blocks int
	// isWrapper says that the decoder sits beside other models, such as a vision tower.
	isWrapper bool
	// isKnown says that paths gives every module its true path.
	isKnown bool
}

// regularWrappers are the model types whose modules transformers renames just as inWrapper does.
var regularWrappers = []string{
	"aya_vision", "gemma3", "glm4v", "internvl", "llava", "llava_next", "llava_next_video", "llava_onevision", "mistral3",
	"mllama", "paligemma", "qwen2_5_omni_thinker", "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_vl", "vipllava",
}

func readArchitecture(config *checkpoint.Config) architecture {
	var arch architecture
	var family string
	var classes []string
	var text struct {
		Blocks int `json:"num_hidden_layers"`
	}
	// A key of the wrong type counts as absent: the comparison with the source's config reports it.
	_, _ = config.Get("model_type", &family)
	_, _ = config.Get("architectures", &classes)
	_, _ = config.Get("num_hidden_layers", &arch.blocks)
	_, _ = config.Get("text_config", &text)
	arch.blocks = cmp.Or(text.Blocks, arch.blocks)
	if len(classes) > 0 {
		arch.class = classes[0]
	}
	arch.isWrapper = slices.ContainsFunc(config.Keys(), func(key string) bool {
		return key == "text_config" || key == "vision_config" || key == "audio_config"
	})
	_, err := model.ParseConfig(config)
	arch.isKnown = err == nil && !arch.isWrapper || slices.Contains(regularWrappers, family) && arch.generates()
	return arch
}

// generates reports whether the model's class has an lm_head.
func (a architecture) generates() bool {
	return a.class == "" || strings.HasSuffix(a.class, "ForCausalLM") || strings.HasSuffix(a.class, "ForConditionalGeneration")
}

// paths returns the paths that a stored module may have in transformers, the likeliest first.
func (a architecture) paths(stored string) []string {
	renamed := strings.Replace(stored, ".block_sparse_moe.", ".mlp.", 1)
	inDecoder := strings.TrimPrefix(renamed, "model.")
	switch {
	case a.isWrapper:
		renamed = inWrapper(renamed)
	case !strings.HasPrefix(inDecoder, "layers.") && inDecoder != "embed_tokens":
	case strings.HasSuffix(a.class, "Model"):
		return []string{inDecoder} // the class is the bare decoder
	default:
		renamed = "model." + inDecoder
	}
	if a.isKnown || renamed == stored {
		return []string{renamed}
	}
	return []string{renamed, stored}
}

// inWrapper gives a stored path the form of transformers 5: the head at the top, and the decoder and towers under model.
func inWrapper(stored string) string {
	for _, prefix := range [][2]string{
		{"lm_head", "lm_head"},
		{"language_model.lm_head", "lm_head"},
		{"language_model.model.", "model.language_model."},
		{"model.layers.", "model.language_model.layers."},
		{"model.embed_tokens", "model.language_model.embed_tokens"},
		{"vision_tower.vision_model.", "model.vision_tower."},
		{"model.", "model."},
	} {
		if rest, found := strings.CutPrefix(stored, prefix[0]); found {
			return prefix[1] + rest
		}
	}
	return "model." + stored
}
