package families

import "github.com/requant-project/requant/model/parts"

// smolLM3 is Llama with no RoPE in some layers, which may have a sliding window instead.
var smolLM3 = family{
	defaults: map[string]any{
		"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true,
	},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		interval := k.size("no_rope_layer_interval", 4, maxLayers)
		// Despite its name, the list has 1 for a layer with RoPE and 0 for one without.
		hasRoPE := perLayer(k, "no_rope_layers", c.Layers, func(layer int) int { return min((layer+1)%interval, 1) })
		c.RoPE = k.rope()
		c.Windows = k.windows(c.Layers, qwenWindowSize(k), func(layer int) bool { return hasRoPE[layer] == 0 })
		mlp := k.mlp(c)
		mlp.Bias = get(k, "mlp_bias", false)
		return c.Assemble(func(layer int) parts.BlockSpec {
			attention := k.biasedAttention(c, layer)
			if hasRoPE[layer] == 0 {
				attention.RoPE = parts.NoRoPE
			}
			return c.Block(attention, mlp)
		})
	},
}
