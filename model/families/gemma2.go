package families

import (
	"math"

	"github.com/requant-project/requant/model/parts"
)

// gemma2 slides in every other layer, and caps both the attention scores and the logits.
var gemma2 = family{
	defaults: map[string]any{
		"vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
		"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
		"max_position_embeddings": 8192, "sliding_window": 4096, "tie_word_embeddings": true,
		"attn_logit_softcapping": 50, "final_logit_softcapping": 30,
	},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		c.RoPE, c.Windows = k.rope(), k.slidingWindows(c.Layers, func(layer int) bool { return layer%2 == 0 })
		return gemmaDecoder(k, c, func(layer int) parts.AttentionSpec {
			attention := k.biasedAttention(c, layer)
			attention.SoftCap = k.softCap("attn_logit_softcapping")
			return attention
		})
	},
}

// gemmaDecoder assembles Gemma 2 or 3. Their norms multiply by 1 + weight, and stand before and after each branch.
func gemmaDecoder(k *keys, c *parts.Config, attentionOf func(layer int) parts.AttentionSpec) *parts.Spec {
	require(k, "hidden_activation", "gelu_pytorch_tanh")
	require(k, "use_bidirectional_attention", false)
	c.NormOffset = 1
	mlp := c.MLP()
	mlp.Activation = parts.GeGLU{}
	spec := c.Assemble(func(layer int) parts.BlockSpec {
		attention := attentionOf(layer)
		attention.ScoreScale = 1 / math.Sqrt(k.positive("query_pre_attn_scalar", 256))
		return c.SandwichBlock(attention, mlp)
	})
	spec.EmbeddingScale = math.Sqrt(float64(c.Hidden))
	spec.LogitCap = k.softCap("final_logit_softcapping")
	return spec
}

// softCap reads a cap, and returns zero if there is none.
func (k *keys) softCap(key string) float64 {
	if get[*float64](k, key, nil) == nil {
		return 0
	}
	return k.positive(key, 0)
}
