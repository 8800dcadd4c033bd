package families

import (
	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/model/parts"
)

// qwen2VL is the decoder of Qwen2-VL and Qwen2.5-VL: Qwen2 with other defaults.
var qwen2VL = family{
	defaults: map[string]any{
		"vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80,
		"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 32768,
		"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": 4096, "max_window_layers": 80,
	},
	spec: qwen2.spec,
}

// qwen3VL is the decoder of Qwen3-VL: Qwen3 with other defaults, and without a sliding window.
var qwen3VL = family{
	defaults: map[string]any{
		"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
		"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128,
		"max_position_embeddings": 128000, "rope_theta": 5e5,
	},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		require(k, "use_sliding_window", false)
		return qwen3.spec(k, c)
	},
}

// qwen3VLMoE is likewise Qwen3-MoE. It always renormalizes the routing weights.
var qwen3VLMoE = family{
	defaults: map[string]any{
		"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24,
		"num_attention_heads": 16, "num_key_value_heads": 16, "max_position_embeddings": 128000, "rope_theta": 5e5,
		"moe_intermediate_size": 1408, "num_experts_per_tok": 4, "norm_topk_prob": true,
	},
	fusedExperts: qwen3MoE.fusedExperts,
	expertLayout: view.ExpertLayout{Order: view.EitherOrder},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		require(k, "use_sliding_window", false)
		if !get(k, "norm_topk_prob", false) { // transformers ignores it, but vLLM does not
			k.unsupported("norm_topk_prob false")
		}
		k.fail(k.config.Set("num_experts", k.expertCount(60, "num_experts", "num_local_experts")))
		return qwen3MoE.spec(k, c)
	},
}
