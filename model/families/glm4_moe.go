package families

import "github.com/requant-project/requant/model/parts"

// glm4MoE is GLM-4.5 to 4.7: DeepSeek's mixture after grouped-query attention, with RoPE on part of each head.
var glm4MoE = family{
	defaults: map[string]any{
		"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "num_key_value_heads": 8,
		"moe_intermediate_size": 1408, "routed_scaling_factor": 1,
		"n_shared_experts": 1, "topk_group": 1, "norm_topk_prob": true,
	},
	fusedExperts: &parts.UsualMLPNames,
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		c.RoPE = k.partialRoPE(k.ropeObject(), c.HeadDim, 0.5)
		attention := k.attention(c, 0)
		if get(k, "use_qk_norm", false) {
			attention = k.normedAttention(c, 0)
		}
		attention.QKVBias, attention.OutputBias = get(k, "attention_bias", false), false
		return deepSeekDecoder(k, c, 1, 128, func(int) parts.Branch { return attention })
	},
}
