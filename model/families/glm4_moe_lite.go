package families

import "github.com/requant-project/requant/model/parts"

// glm4MoELite is GLM-4.7-Flash: DeepSeek-V3 with other defaults.
var glm4MoELite = family{
	defaults: map[string]any{
		"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "rope_interleave": true,
		"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256,
		"moe_intermediate_size": 1536, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8,
		"n_shared_experts": 1, "topk_group": 1, "norm_topk_prob": true,
	},
	fusedExperts: &parts.UsualMLPNames,
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		attention := latentAttention(k, c)
		require(k, "head_dim", attention.RotaryDim)
		return deepSeekDecoder(k, c, 1, 64, func(int) parts.Branch { return attention })
	},
}
