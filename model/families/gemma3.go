package families

import (
	"math"

	"github.com/requant-project/requant/model/parts"
)

// gemma3 is Gemma 3's text model. Its norms multiply by 1 + weight, and stand both before and after each branch.
// Most layers have a sliding window, and those have a RoPE of their own.
var gemma3 = family{
	defaults: map[string]any{
		"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
		"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
		"max_position_embeddings": 131072, "sliding_window": 4096, "tie_word_embeddings": true,
	},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		require(k, "hidden_activation", "gelu_pytorch_tanh")
		require(k, "use_bidirectional_attention", false)
		require[any](k, "final_logit_softcapping", nil)
		require[any](k, "attn_logit_softcapping", nil) // transformers ignores it, but vLLM does not

		c.NormOffset, c.Windows = 1, gemma3Windows(k, c)
		fullRoPE, slidingRoPE := gemma3RoPE(k)
		scalar := get(k, "query_pre_attn_scalar", 256.0)
		if scalar <= 0 {
			k.refuse("query_pre_attn_scalar is %v, but must be positive", scalar)
		}
		mlp := c.MLP()
		mlp.Activation = parts.GeGLU{}
		spec := c.Assemble(func(layer int) parts.BlockSpec {
			attention := k.normedAttention(c, layer)
			attention.ScoreScale = 1 / math.Sqrt(scalar)
			attention.RoPE = fullRoPE
			if attention.Window > 0 {
				attention.RoPE = slidingRoPE
			}
			return parts.BlockSpec{
				{Pre: c.Norm("input_layernorm"), Branch: attention, Post: c.Norm("post_attention_layernorm")},
				{Pre: c.Norm("pre_feedforward_layernorm"), Branch: mlp, Post: c.Norm("post_feedforward_layernorm")},
			}
		})
		spec.EmbeddingScale = math.Sqrt(float64(c.Hidden))
		return spec
	},
}

func gemma3Windows(k *keys, c *parts.Config) []int {
	size := k.windowSize()
	return k.windows(c.Layers, size, func(layer int) bool {
		slides := (layer+1)%k.size("sliding_window_pattern", 6, maxWidth) != 0
		if slides && size == 0 {
			k.unsupported("sliding layers whose sliding_window is null")
		}
		return slides
	})
}

// gemma3RoPE reads rope_parameters, which transformers 5 nests by layer type, and the flat keys of transformers 4.
func gemma3RoPE(k *keys) (full, sliding parts.RoPE) {
	for key := range get[map[string]any](k, "rope_parameters", nil) {
		if key != "full_attention" && key != "sliding_attention" {
			k.unsupported("rope_parameters that are not nested by layer type")
			return full, sliding
		}
	}
	// transformers 5 ignores both of these for this family, and transformers 4 does not.
	if scaling := get(k, "rope_scaling", ropeObject{}); scaling.Kind == "" && scaling.OldKind != "" {
		k.unsupported("rope_scaling that has a type but no rope_type")
	}
	require[any](k, "original_max_position_embeddings", nil)

	byType := get[map[string]ropeObject](k, "rope_parameters", nil)
	scaled := get(k, "rope_scaling", byType["full_attention"]) // rope_scaling's keys overwrite the others
	full = k.ropeFrom(scaled, get(k, "rope_theta", 1e6))
	sliding = k.ropeFrom(byType["sliding_attention"], get(k, "rope_local_base_freq", 1e4))
	return full, sliding
}
