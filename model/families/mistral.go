package families

import "github.com/requant-project/requant/model/parts"

// mistral has a sliding window.
var mistral = family{
	defaults: map[string]any{"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		c.RoPE, c.Windows = k.rope(), k.windows(c.Layers, k.windowSize(), everyLayer)
		return c.Assemble(func(layer int) parts.BlockSpec { return c.Block(k.attention(c, layer), k.mlp(c)) })
	},
}
