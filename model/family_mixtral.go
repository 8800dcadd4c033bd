package model

import "github.com/requant-project/requant/tensor"

// mixtral is Mistral with experts in place of every MLP.
var mixtral = family{
	defaults: map[string]any{
		"max_position_embeddings": 131072, "num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5,
	},
	window:        alwaysWindowed,
	uniformWindow: true,
	extend: func(c *Config, file *configFile) error {
		c.Experts = &Experts{
			Count:        file.expertCount(8, "num_local_experts", "num_experts"),
			Intermediate: c.Intermediate,
			Rule:         tensor.RoutingRule{PerToken: valueOf(file, "num_experts_per_tok", 2), Normalize: true},
			Sparse:       c.layersWhere(func(int) bool { return true }),
			module:       "block_sparse_moe",
			projections:  projections{"w1", "w3", "w2"},
		}
		return nil
	},
}
