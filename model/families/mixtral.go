package families

import (
	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/tensor"
)

var mixtralNames = parts.MLPNames{Module: "block_sparse_moe", Gate: "w1", Up: "w3", Down: "w2"}

// mixtral is Mistral with experts in place of every MLP.
var mixtral = family{
	defaults: map[string]any{
		"max_position_embeddings": 131072, "num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5,
	},
	fusedExperts: &mixtralNames,
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		c.RoPE, c.Windows = k.rope(), k.uniformWindows(c.Layers, k.windowSize())
		mixture := k.checkMixture(c, parts.MixtureSpec{
			Names:      mixtralNames,
			Activation: k.mlp(c).Activation,
			Count:      k.expertCount(8, "num_local_experts", "num_experts"),
			Width:      c.Intermediate,
			Rule:       tensor.RoutingRule{PerToken: get(k, "num_experts_per_tok", 2), Normalize: true},
		})
		return c.Assemble(func(layer int) parts.BlockSpec { return c.Block(k.attention(c, layer), mixture) })
	},
}
