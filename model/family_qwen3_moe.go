package model

import (
	"slices"

	"github.com/requant-project/requant/tensor"
)

// qwen3MoE is Qwen3 with experts in place of some or all MLPs.
var qwen3MoE = family{
	defaults:      map[string]any{"max_position_embeddings": 32768, "num_key_value_heads": 4, "intermediate_size": 6144, "sliding_window": 4096},
	attentionBias: true,
	qkNorm:        true,
	window:        windowedOnRequest,
	uniformWindow: true,
	extend: func(c *Config, file *configFile) error {
		step, denseLayers := valueOf(file, "decoder_sparse_step", 1), valueOf[[]int](file, "mlp_only_layers", nil)
		if err := checkSize("decoder_sparse_step", step, maxLayers); err != nil {
			return err
		}
		count := file.expertCount(128, "num_experts", "num_local_experts")
		c.Experts = &Experts{
			Count:        count,
			Intermediate: valueOf(file, "moe_intermediate_size", 768),
			Rule:         tensor.RoutingRule{PerToken: valueOf(file, "num_experts_per_tok", 8), Normalize: valueOf(file, "norm_topk_prob", false)},
			Sparse: c.layersWhere(func(layer int) bool {
				return count != 0 && (layer+1)%step == 0 && !slices.Contains(denseLayers, layer)
			}),
			module:      "mlp",
			projections: usualProjections,
		}
		return requireValue(file, "shared_expert_intermediate_size", 0)
	},
}
