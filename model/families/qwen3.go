package families

import "github.com/requant-project/requant/model/parts"

// qwen3 normalizes each query and key head.
var qwen3 = family{
	defaults: map[string]any{
		"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096,
	},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		c.RoPE, c.Windows = k.rope(), qwenWindows(k, c)
		return c.Assemble(func(layer int) parts.BlockSpec { return c.Block(k.normedAttention(c, layer), k.mlp(c)) })
	},
}
