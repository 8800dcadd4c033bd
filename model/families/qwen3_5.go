package families

import (
	"cmp"
	"maps"

	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/tensor"
)

// qwen35 is the decoder of Qwen3.5 and its successors. Most layers have Gated DeltaNet, and the rest
// attention with an output gate. Norms multiply by 1 + weight.
var qwen35 = family{
	defaults: qwen35Defaults(map[string]any{
		"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
		"num_key_value_heads": 4,
	}),
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		mixerOf, mlp := qwen35Mixers(k, c, false), k.mlp(c)
		return c.Assemble(func(layer int) parts.BlockSpec { return c.Block(mixerOf(layer), mlp) })
	},
}

// qwen35MoE has experts in place of every MLP.
var qwen35MoE = family{
	defaults: qwen35Defaults(map[string]any{
		"vocab_size": 248320, "hidden_size": 2048, "intermediate_size": 1, "num_hidden_layers": 40,
		"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8,
	}),
	fusedExperts: &parts.UsualMLPNames,
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		require(k, "norm_topk_prob", true) // transformers ignores it, but vLLM does not
		mixerOf, mixture := qwen35Mixers(k, c, false), k.checkMixture(c, qwen35Mixture(k, c))
		return c.Assemble(func(layer int) parts.BlockSpec { return c.Block(mixerOf(layer), mixture) })
	},
}

// qwen35Defaults adds a family's own defaults to those that all of these share.
func qwen35Defaults(own map[string]any) map[string]any {
	defaults := map[string]any{
		"num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32768, "norm_topk_prob": true,
	}
	maps.Copy(defaults, own)
	return defaults
}

// qwen35Mixers returns the function that gives each layer's DeltaNet or attention.
func qwen35Mixers(k *keys, c *parts.Config, fusedProjections bool) func(layer int) parts.Branch {
	// transformers ignores these, but vLLM does not.
	require(k, "attn_output_gate", true)
	require(k, "layer_scale", false)
	require[any](k, "dual_chunk_attention_config", nil)
	k.requireSiLU("output_gate_type")

	c.NormOffset, c.RoPE = 1, k.partialRoPE(k.ropeObject(), c.HeadDim, 0.25)
	deltaNet := parts.DeltaNetSpec{
		Module:     "linear_attn",
		KeyHeads:   k.size("linear_num_key_heads", 16, maxScanHeads),
		ValueHeads: k.size("linear_num_value_heads", 32, maxScanHeads),
		KeyDim:     k.scanDim("linear_key_head_dim", 128),
		ValueDim:   k.scanDim("linear_value_head_dim", 128),
		Taps:       k.size("linear_conv_kernel_dim", 4, maxTaps),
		Norm:       parts.Norm{Weight: "norm.weight", Epsilon: c.NormEpsilon}, // the one norm without the offset
		Fused:      fusedProjections,
	}
	if deltaNet.ValueHeads%deltaNet.KeyHeads != 0 {
		k.refuse("linear_num_key_heads (%d) must divide linear_num_value_heads (%d)",
			deltaNet.KeyHeads, deltaNet.ValueHeads)
	}
	interval := k.size("full_attention_interval", 4, maxLayers)
	types := perLayer(k, "layer_types", c.Layers, func(layer int) string {
		if (layer+1)%interval == 0 {
			return fullAttention
		}
		return linearAttention
	})
	return func(layer int) parts.Branch {
		kind := cmp.Or(olderLayerTypes[types[layer]], types[layer])
		if kind == linearAttention {
			return deltaNet
		}
		if kind != fullAttention {
			k.unsupported("layer type %q", kind)
		}
		attention := k.normedAttention(c, layer)
		attention.Gate = parts.GateInQuery
		return attention
	}
}

// qwen35Mixture is softmax routing beside a shared expert that has a gate of its own.
func qwen35Mixture(k *keys, c *parts.Config) parts.MixtureSpec {
	mlp := k.mlp(c)
	return parts.MixtureSpec{
		Names:      mlp.Names,
		Activation: mlp.Activation,
		Count:      get(k, "num_experts", 0),
		Width:      get(k, "moe_intermediate_size", 512),
		Shared: parts.SharedExpert{
			Module: "shared_expert", Width: k.size("shared_expert_intermediate_size", 512, maxWidth),
			Gate: "shared_expert_gate",
		},
		Rule: tensor.RoutingRule{
			PerToken:  get(k, "num_experts_per_tok", 0),
			Normalize: get(k, "norm_topk_prob", false),
		},
	}
}
