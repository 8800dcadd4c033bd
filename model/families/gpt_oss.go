package families

import (
	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/tensor"
)

var gptOSSNames = parts.MLPNames{Module: "mlp", Gate: "gate_up_proj", Up: "gate_up_proj", Down: "down_proj"}

// gptOSS has attention sinks, a sliding window in every other layer, and experts with biases and a clamped gate.
var gptOSS = family{
	defaults: map[string]any{
		"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
		"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5,
		"max_position_embeddings": 131072, "rope_theta": 150000, "sliding_window": 128, "attention_bias": true,
	},
	fusedExperts: &gptOSSNames,
	expertLayout: view.ExpertLayout{Order: view.InputsFirst, Interleaved: true},
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		c.RoPE = gptOSSRoPE(k)
		c.Windows = k.windows(c.Layers, k.windowSize(), func(layer int) bool { return layer%2 == 0 })
		activation := parts.ClampedSwiGLU{Alpha: get(k, "swiglu_alpha", 1.702), Limit: get(k, "swiglu_limit", 7.0)}
		if activation.Alpha <= 0 || activation.Limit <= 0 {
			k.refuse("swiglu_alpha and swiglu_limit must be positive, not %v and %v",
				activation.Alpha, activation.Limit)
		}
		mixture := k.checkMixture(c, parts.MixtureSpec{
			Names:       gptOSSNames,
			Router:      "router",
			Bias:        true,
			Interleaved: true,
			Activation:  activation,
			Count:       k.expertCount(128, "num_local_experts", "num_experts"),
			Width:       c.Intermediate,
			// A softmax over the chosen logits equals the one over all, normalized again.
			Rule: tensor.RoutingRule{PerToken: get(k, "num_experts_per_tok", 4), Normalize: true},
		})
		return c.Assemble(func(layer int) parts.BlockSpec {
			attention := k.attention(c, layer)
			attention.QKVBias = get(k, "attention_bias", false)
			attention.OutputBias, attention.Sinks = attention.QKVBias, true
			return c.Block(attention, mixture)
		})
	},
}

// gptOSSRoPE is yarn unless the config asks for another kind.
func gptOSSRoPE(k *keys) parts.RoPE {
	if len(get[map[string]any](k, "rope_scaling", nil)) > 0 || get[map[string]any](k, "rope_parameters", nil) != nil {
		return k.rope()
	}
	yarn := ropeObject{Kind: "yarn", Factor: new(32.0), OriginalContext: new(4096.0), Truncate: new(false)}
	return k.ropeFrom(yarn, get(k, "rope_theta", 0.0))
}
