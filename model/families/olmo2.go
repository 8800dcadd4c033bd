package families

import "github.com/requant-project/requant/model/parts"

// olmo2 has its norms after each branch, and none before. Its query and key norms span all heads.
var olmo2 = family{
	defaults: map[string]any{"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		c.RoPE = k.rope()
		return c.Assemble(func(layer int) parts.BlockSpec { return olmoBlock(k, c, k.normedAttention(c, layer)) })
	},
}

func olmoBlock(k *keys, c *parts.Config, attention parts.AttentionSpec) parts.BlockSpec {
	attention.NormsSpanHeads = true
	return parts.BlockSpec{
		{Branch: attention, Post: c.Norm("post_attention_layernorm")},
		{Branch: k.mlp(c), Post: c.Norm("post_feedforward_layernorm")},
	}
}
