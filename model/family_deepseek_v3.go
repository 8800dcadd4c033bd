package model

import (
	"cmp"

	"github.com/requant-project/requant/tensor"
)

// deepSeekV3 has latent attention and, after a few dense layers, grouped and shared experts.
// Its layers for multi-token prediction are numbered past the last, and play no part in the logits.
var deepSeekV3 = family{
	// A null turns each of these off.
	defaults: map[string]any{
		"max_position_embeddings": 4096, "q_lora_rank": 1536, "rope_interleave": true,
		"n_shared_experts": 1, "n_group": 8, "norm_topk_prob": true,
	},
	attentionBias: true,
	extend: func(c *Config, file *configFile) error {
		c.Latent = &Latent{
			QueryRank:   valueOf(file, "q_lora_rank", 0),
			KeyRank:     valueOf(file, "kv_lora_rank", 512),
			PlainDim:    valueOf(file, "qk_nope_head_dim", 128),
			RotaryDim:   valueOf(file, "qk_rope_head_dim", 64),
			ValueDim:    valueOf(file, "v_head_dim", 128),
			Interleaved: valueOf(file, "rope_interleave", false),
			Sharpness:   file.RoPE.sharpness(c.RoPE),
		}
		c.HeadDim = c.Latent.PlainDim + c.Latent.RotaryDim

		firstSparse := valueOf(file, "first_k_dense_replace", 3)
		c.Experts = &Experts{
			Count:        file.expertCount(256, "n_routed_experts", "num_local_experts"),
			Intermediate: valueOf(file, "moe_intermediate_size", 2048),
			Shared:       valueOf(file, "n_shared_experts", 0),
			Rule: tensor.RoutingRule{
				PerToken:   valueOf(file, "num_experts_per_tok", 8),
				Sigmoid:    true,
				Groups:     valueOf(file, "n_group", 1),
				KeptGroups: valueOf(file, "topk_group", 4),
				Normalize:  valueOf(file, "norm_topk_prob", false),
				Scale:      valueOf(file, "routed_scaling_factor", 2.5),
			},
			ChoiceBias:  true,
			Sparse:      c.layersWhere(func(layer int) bool { return layer >= firstSparse }),
			module:      "mlp",
			projections: usualProjections,
		}
		if scale := c.Experts.Rule.Scale; scale <= 0 {
			return refuseConfig("routed_scaling_factor is %v, but must be positive", scale)
		}
		// transformers ignores the first three, but vLLM and DeepSeek's own code do not.
		return cmp.Or(
			requireValue(file, "scoring_func", "sigmoid"),
			requireValue(file, "topk_method", "noaux_tc"),
			requireValue(file, "moe_layer_freq", 1),
			requireValue(file, "num_key_value_heads", c.Heads),
			requireValue(file, "head_dim", c.Latent.RotaryDim),
			requireValue[any](file, "index_topk", nil),
			requireValue[any](file, "llama_4_scaling", nil),
		)
	},
}
