package families

import "github.com/requant-project/requant/formats/checkpoint"

// wrappers lists the model types that hold a decoder beside vision or audio towers. Text passes only the decoder.
var wrappers = map[string]wrapper{
	"gemma3":         {decoder: "gemma3_text", tied: true},
	"gemma4":         {decoder: "gemma4_text", tied: true},
	"gemma4_unified": {decoder: "gemma4_unified_text", tied: true},
	"idefics3":       {decoder: "llama", anyDecoder: true},
	"kimi_k25":       {decoder: "deepseek_v3", anyDecoder: true, tied: true},
	"mistral3":       {decoder: "mistral", anyDecoder: true, tied: true},
	"muse_glimmer":   {decoder: "muse_glimmer_text"},
	"qwen2_5_vl":     {decoder: "qwen2_5_vl_text", wasFlat: true},
	"qwen2_vl":       {decoder: "qwen2_vl_text", wasFlat: true},
	"qwen3_5":        {decoder: "qwen3_5_text"},
	"qwen3_5_moe":    {decoder: "qwen3_5_moe_text"},
	"qwen3_vl":       {decoder: "qwen3_vl_text"},
	"qwen3_vl_moe":   {decoder: "qwen3_vl_moe_text"},
	"smolvlm":        {decoder: "llama", anyDecoder: true},
}

type wrapper struct {
	// decoder is the family of text_config.
	decoder string
	// anyDecoder says that text_config may name another family. Otherwise transformers ignores its model_type.
	anyDecoder bool
	// tied is the default of tie_word_embeddings. The head belongs to the wrapper, so that key is at the top level.
	tied bool
	// wasFlat says that older configs have the decoder's keys at the top level, and may tie the head in text_config.
	wasFlat bool
}

// decoderConfig returns the config that a wrapper's decoder would have on its own, and any other config as it is.
func decoderConfig(config *checkpoint.Config) (*checkpoint.Config, error) {
	outer := newKeys(config, nil)
	w, isWrapper := wrappers[get(outer, "model_type", "")]
	if !isWrapper {
		return config, outer.err
	}
	inner := newKeys(config, nil)
	if get[map[string]any](outer, "text_config", nil) != nil {
		raw, _ := config.Raw("text_config")
		inner.config, inner.err = checkpoint.ParseConfig(raw)
	} else if !w.wasFlat {
		outer.unsupported("a wrapper without a text_config")
	}
	if outer.fail(inner.err); outer.err != nil {
		return nil, outer.err
	}

	family, tied := w.decoder, get(outer, "tie_word_embeddings", w.tied)
	if w.anyDecoder {
		family = get(inner, "model_type", family)
	}
	if w.wasFlat {
		tied = tied || get(inner, "tie_word_embeddings", false)
	}
	outer.fail(inner.err)
	outer.fail(inner.config.Set("model_type", family))
	outer.fail(inner.config.Set("tie_word_embeddings", tied))
	return inner.config, outer.err
}
