package families

import "github.com/requant-project/requant/model/parts"

// qwen2 has biases on the query, key and value.
var qwen2 = family{
	defaults: map[string]any{"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		c.RoPE, c.Windows = k.rope(), qwenWindows(k, c)
		return c.Assemble(func(layer int) parts.BlockSpec {
			attention := k.attention(c, layer)
			attention.QKVBias = true
			return c.Block(attention, k.mlp(c))
		})
	},
}

func qwenWindowSize(k *keys) int {
	if !get(k, "use_sliding_window", false) {
		return 0
	}
	return k.windowSize()
}

func qwenWindows(k *keys, c *parts.Config) []int {
	first := get(k, "max_window_layers", 28)
	return k.windows(c.Layers, qwenWindowSize(k), func(layer int) bool { return layer >= first })
}
