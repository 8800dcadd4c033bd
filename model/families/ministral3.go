package families

import "github.com/requant-project/requant/model/parts"

// ministral3 is Mistral whose queries grow with their position, once that is past the original context.
var ministral3 = family{
	defaults: map[string]any{
		"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5,
		"rope_parameters": map[string]any{
			"type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
			"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
		},
	},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		object := k.ropeObject()
		growth := parts.QueryGrowth{Rate: valueOr(object.QueryScaling, 0)}
		if growth.Rate != 0 {
			context := int(valueOr(object.OriginalContext, 0))
			growth.Period = k.checkSize("original_max_position_embeddings", context, maxWidth)
		}
		object.QueryScaling = nil
		c.RoPE = k.ropeFrom(object, get(k, "rope_theta", 10000.0))
		c.Windows = k.uniformWindows(c.Layers, k.windowSize())
		attention := k.attention(c, 0)
		attention.QueryGrowth = growth
		return c.Assemble(func(int) parts.BlockSpec { return c.Block(attention, k.mlp(c)) })
	},
}
