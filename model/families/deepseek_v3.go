package families

import (
	"cmp"
	"math"

	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/tensor"
)

// deepSeekV3 has latent attention and, after a few dense layers, grouped and shared experts. Kimi K2 is the same.
// Its layers for multi-token prediction are numbered past the last, and play no part in the logits.
var deepSeekV3 = family{
	defaults: map[string]any{
		"max_position_embeddings": 4096, "q_lora_rank": 1536, "rope_interleave": true,
		"n_shared_experts": 1, "n_group": 8, "norm_topk_prob": true,
	},
	fusedExperts: &parts.UsualMLPNames,
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		require[any](k, "index_topk", nil)
		attention := latentAttention(k, c)
		require(k, "head_dim", attention.RotaryDim)
		return deepSeekDecoder(k, c, 3, 256, func(int) parts.Branch { return attention })
	},
}

// deepSeekDecoder follows each layer's attention with an MLP or with DeepSeek's mixture.
// The numbers of leading dense layers and of experts serve where the config has none.
func deepSeekDecoder(
	k *keys, c *parts.Config, denseLayers, experts int, attention func(layer int) parts.Branch,
) *parts.Spec {
	mlp, mixture := k.mlp(c), deepSeekMixture(k, c, experts)
	denseLayers = get(k, "first_k_dense_replace", denseLayers)
	kinds := perLayer(k, "mlp_layer_types", c.Layers, func(layer int) string {
		if layer < denseLayers {
			return "dense"
		}
		return "sparse"
	})
	return c.Assemble(func(layer int) parts.BlockSpec {
		if kinds[layer] == "sparse" {
			return c.Block(attention(layer), k.checkMixture(c, mixture))
		}
		if kinds[layer] != "dense" {
			k.unsupported("MLP layer type %q", kinds[layer])
		}
		return c.Block(attention(layer), mlp)
	})
}

func deepSeekMixture(k *keys, c *parts.Config, experts int) parts.MixtureSpec {
	// transformers ignores these three, but vLLM and DeepSeek's own code do not.
	require(k, "scoring_func", "sigmoid")
	require(k, "topk_method", "noaux_tc")
	require(k, "moe_layer_freq", 1)

	mlp, width := k.mlp(c), get(k, "moe_intermediate_size", 2048)
	return parts.MixtureSpec{
		Names:      mlp.Names,
		Activation: mlp.Activation,
		Count:      k.expertCount(experts, "n_routed_experts", "num_local_experts"),
		Width:      width,
		Shared:     parts.SharedExpert{Module: "shared_experts", Width: get(k, "n_shared_experts", 0) * width},
		Rule: tensor.RoutingRule{
			PerToken:   get(k, "num_experts_per_tok", 8),
			Sigmoid:    true,
			Groups:     get(k, "n_group", 1),
			KeptGroups: get(k, "topk_group", 4),
			Normalize:  get(k, "norm_topk_prob", false),
			Scale:      k.positive("routed_scaling_factor", 2.5),
		},
		ChoiceBias: "gate.e_score_correction_bias",
	}
}

func latentAttention(k *keys, c *parts.Config) parts.LatentSpec {
	const normEpsilon = 1e-6 // whatever rms_norm_eps says
	a := parts.LatentSpec{
		Module:      "self_attn",
		Heads:       c.Heads,
		RoPE:        k.rope(),
		QueryRank:   get(k, "q_lora_rank", 0),
		KeyRank:     k.size("kv_lora_rank", 512, maxWidth),
		QueryNorm:   &parts.Norm{Weight: "q_a_layernorm.weight", Epsilon: normEpsilon},
		KeyNorm:     &parts.Norm{Weight: "kv_a_layernorm.weight", Epsilon: normEpsilon},
		PlainDim:    k.size("qk_nope_head_dim", 128, maxWidth),
		RotaryDim:   k.size("qk_rope_head_dim", 64, maxWidth),
		ValueDim:    k.size("v_head_dim", 128, maxWidth),
		Bias:        get(k, "attention_bias", false),
		Interleaved: get(k, "rope_interleave", false),
	}
	// The scores grow to make up for a stretched context.
	growth := yarnGrowth(a.RoPE.Factor, k.ropeObject().MagnitudeAll)
	a.ScoreFactor = growth * growth

	require(k, "num_key_value_heads", c.Heads)
	require[any](k, "llama_4_scaling", nil)
	switch {
	case a.RotaryDim%2 != 0:
		k.refuse("qk_rope_head_dim is %d, but must be even", a.RotaryDim)
	case a.ValueDim > tensor.MaxHeadDim:
		k.unsupported("v_head_dim %d (the most is %d)", a.ValueDim, tensor.MaxHeadDim)
	case !(a.ScoreFactor > 0) || math.IsInf(a.ScoreFactor, 0):
		k.refuse("mscale_all_dim multiplies the attention scores by %v", a.ScoreFactor)
	}
	k.checkSize("q_lora_rank", cmp.Or(a.QueryRank, 1), maxWidth)
	k.checkHeadDim(a.PlainDim + a.RotaryDim)
	return a
}
