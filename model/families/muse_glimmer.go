package families

import (
	"math"

	"github.com/requant-project/requant/model/parts"
)

// museGlimmer has Gemma's four norms. It gates the attention's output, normalizes embeddings, queries and keys
// without weights, and has no RoPE in its full layers.
var museGlimmer = family{
	defaults: map[string]any{
		"vocab_size": 202048, "hidden_size": 6656, "intermediate_size": 19968, "num_hidden_layers": 52,
		"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1e-5,
		"max_position_embeddings": 131072, "sliding_window": 2048,
	},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		require(k, "hidden_activation", "silu")
		isLocal := func(layer int) bool { return (c.Layers-1-layer)%4 != 0 }
		c.NormOffset, c.RoPE, c.Windows = 1, k.rope(), k.slidingWindows(c.Layers, isLocal)
		thetas := perLayer(k, "layer_rope_theta", c.Layers, func(layer int) float64 {
			if isLocal(layer) {
				return c.RoPE.Theta
			}
			return 0
		})
		weightless := &parts.Norm{Epsilon: c.NormEpsilon}
		spec := c.Assemble(func(layer int) parts.BlockSpec {
			attention := k.biasedAttention(c, layer)
			attention.Gate, attention.QueryNorm, attention.KeyNorm = parts.GateProjection, weightless, weightless
			attention.ScoreScale = k.positive("qk_scale_factor", 3.87) / math.Sqrt(float64(c.HeadDim))
			if thetas[layer] == 0 {
				attention.RoPE = parts.NoRoPE
			} else if thetas[layer] != c.RoPE.Theta {
				k.unsupported("layer_rope_theta %v, which is neither 0 nor rope_theta", thetas[layer])
			}
			block := c.SandwichBlock(attention, c.MLP())
			for _, sublayer := range block {
				sublayer.Post.Epsilon = k.positive("post_norm_eps", 1e-8)
			}
			return block
		})
		spec.EmbeddingNorm, spec.FinalNorm.Offset = weightless, 0
		spec.LogitScale = k.positive("output_multiplier", 1/math.Sqrt(26))
		spec.LogitCap = k.positive("final_logit_softcapping", 20)
		return spec
	},
}
