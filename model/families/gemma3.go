package families

import "github.com/requant-project/requant/model/parts"

// gemma3 is Gemma 3's text model. It normalizes each query and key head.
// Most layers have a sliding window, and those have a RoPE of their own.
var gemma3 = family{
	defaults: map[string]any{
		"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
		"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
		"max_position_embeddings": 131072, "sliding_window": 4096, "tie_word_embeddings": true,
	},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		require[any](k, "final_logit_softcapping", nil) // transformers applies it to the text model, but not in the wrapper
		require[any](k, "attn_logit_softcapping", nil)  // transformers ignores it, but vLLM does not

		period := k.size("sliding_window_pattern", 6, maxWidth)
		c.Windows = k.slidingWindows(c.Layers, func(layer int) bool { return (layer+1)%period != 0 })
		ropes := k.ropeByLayerType(get(k, "rope_theta", 1e6), get(k, "rope_local_base_freq", 1e4))
		return gemmaDecoder(k, c, func(layer int) parts.AttentionSpec {
			attention := k.normedAttention(c, layer)
			attention.RoPE = ropes.forWindow(attention.Window)
			return attention
		})
	},
}
