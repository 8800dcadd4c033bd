package families

import (
	"slices"

	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/tensor"
)

// qwen3MoE is Qwen3 with experts in place of some or all MLPs.
var qwen3MoE = family{
	defaults: map[string]any{
		"max_position_embeddings": 32768, "num_key_value_heads": 4, "intermediate_size": 6144, "sliding_window": 4096,
	},
	fusedExperts: &parts.UsualMLPNames,
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		c.RoPE, c.Windows = k.rope(), k.uniformWindows(c.Layers, qwenWindowSize(k))
		mlp := k.mlp(c)
		mixture := parts.MixtureSpec{
			Names:      mlp.Names,
			Activation: mlp.Activation,
			Count:      k.expertCount(128, "num_experts", "num_local_experts"),
			Width:      get(k, "moe_intermediate_size", 768),
			Rule: tensor.RoutingRule{
				PerToken:  get(k, "num_experts_per_tok", 8),
				Normalize: get(k, "norm_topk_prob", false),
			},
		}
		require(k, "shared_expert_intermediate_size", 0)
		mlpOf := qwenMLPs(k, c, mixture)
		return c.Assemble(func(layer int) parts.BlockSpec { return c.Block(k.normedAttention(c, layer), mlpOf(layer)) })
	},
}

// qwenMLPs returns the function that gives each layer's MLP or mixture of experts.
func qwenMLPs(k *keys, c *parts.Config, mixture parts.MixtureSpec) func(layer int) parts.Branch {
	step, denseLayers := k.size("decoder_sparse_step", 1, maxLayers), get[[]int](k, "mlp_only_layers", nil)
	return func(layer int) parts.Branch {
		if mixture.Count == 0 || (layer+1)%step != 0 || slices.Contains(denseLayers, layer) {
			return k.mlp(c)
		}
		return k.checkMixture(c, mixture)
	}
}
