package families

import "github.com/requant-project/requant/model/parts"

// llama is the usual decoder, with biases if the config asks for them.
var llama = family{
	defaults: map[string]any{"max_position_embeddings": 2048},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		c.RoPE = k.rope()
		attention, mlp := k.biasedAttention(c, 0), k.mlp(c)
		mlp.Bias = get(k, "mlp_bias", false)
		return c.Assemble(func(int) parts.BlockSpec { return c.Block(attention, mlp) })
	},
}
