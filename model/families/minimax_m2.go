package families

import (
	"slices"

	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/tensor"
)

// miniMaxM2 has Mixtral's names, sigmoid routing with a bias on the choice, and query and key norms across all heads.
var miniMaxM2 = family{
	defaults: map[string]any{
		"max_position_embeddings": 196608, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6,
	},
	fusedExperts: &mixtralNames,
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		// transformers ignores all of these, but vLLM or MiniMax's own code do not.
		require(k, "scoring_func", "sigmoid")
		require(k, "use_routing_bias", true)
		require(k, "shared_intermediate_size", 0)
		require(k, "use_qk_norm", true)
		require(k, "qk_norm_type", "per_layer")
		require(k, "attention_bias", false)
		require[any](k, "sliding_window", nil)
		if slices.Contains(get[[]int](k, "attn_type_list", nil), 0) {
			k.unsupported("linear attention (0 in attn_type_list)")
		}

		rotated := float64(get(k, "rotary_dim", c.HeadDim))
		c.RoPE = k.partialRoPE(k.ropeObject(), c.HeadDim, rotated/float64(c.HeadDim))
		attention := k.normedAttention(c, 0)
		attention.NormsSpanHeads = true
		mixture := k.checkMixture(c, parts.MixtureSpec{
			Names:      mixtralNames,
			Activation: k.mlp(c).Activation,
			Count:      k.expertCount(256, "num_local_experts", "num_experts"),
			Width:      c.Intermediate,
			Rule:       tensor.RoutingRule{PerToken: get(k, "num_experts_per_tok", 8), Sigmoid: true, Normalize: true},
			ChoiceBias: "e_score_correction_bias",
		})
		return c.Assemble(func(int) parts.BlockSpec { return c.Block(attention, mixture) })
	},
}
