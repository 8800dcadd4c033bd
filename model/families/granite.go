package families

import "github.com/requant-project/requant/model/parts"

// granite is Llama with multipliers on the embeddings, the attention scores, each branch and the logits.
var granite = family{
	defaults: llama.defaults,
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		c.RoPE = k.rope()
		attention, mlp := k.biasedAttention(c, 0), k.mlp(c)
		attention.ScoreScale = k.positive("attention_multiplier", 1)
		mlp.Bias = get(k, "mlp_bias", false)
		block := c.Block(attention, mlp)
		for i := range block {
			block[i].Scale = k.positive("residual_multiplier", 1)
		}
		spec := c.Assemble(func(int) parts.BlockSpec { return block })
		spec.EmbeddingScale = k.positive("embedding_multiplier", 1)
		spec.LogitScale = 1 / k.positive("logits_scaling", 1)
		return spec
	},
}
