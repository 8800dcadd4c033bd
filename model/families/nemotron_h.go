package families

import (
	"cmp"

	"github.com/requant-project/requant/model/parts"
)

// nemotronH has one branch in each layer: Mamba-2, attention without RoPE, an MLP or a mixture of experts.
var nemotronH = family{
	defaults: map[string]any{
		"vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 21504,
		"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
		"num_hidden_layers":   1, // the list of layer types overrides it, and transformers 5 does not save it
		"num_experts_per_tok": 2, "moe_intermediate_size": 7688, "topk_group": 1,
		"norm_topk_prob": true, "routed_scaling_factor": 1,
	},
	fusedExperts: &nemotronMLPNames,
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		// transformers ignores these, but vLLM or the model's own code does not.
		require(k, "attention_bias", false)
		require(k, "tie_word_embeddings", false)
		require[any](k, "sliding_window", nil)
		require[any](k, "block_configs", nil)

		types := nemotronLayerTypes(k)
		c.Layers, c.RoPE = len(types), parts.NoRoPE
		c.NormEpsilon = k.positive("layer_norm_epsilon", 1e-5)
		spec := c.Assemble(func(layer int) parts.BlockSpec {
			return parts.BlockSpec{{Pre: c.Norm("norm"), Branch: nemotronMixer(k, c, layer, types[layer])}}
		})
		spec.Root, spec.EmbeddingName, spec.FinalNorm = "backbone.", "embeddings.weight", *c.Norm("norm_f")
		return spec
	},
}

var (
	nemotronMLPNames = parts.MLPNames{Module: "mixer", Up: "up_proj", Down: "down_proj"}
	// nemotronLetters are the layer types as hybrid_override_pattern spells them.
	nemotronLetters = map[rune]string{'M': linearAttention, '*': fullAttention, '-': "mlp", 'E': "moe"}
)

func nemotronLayerTypes(k *keys) []string {
	types := get(k, "layers_block_type", get[[]string](k, "layer_types", nil))
	if types == nil {
		for _, letter := range get(k, "hybrid_override_pattern", "ME*-") {
			types = append(types, cmp.Or(nemotronLetters[letter], string(letter)))
		}
	}
	if k.checkSize("the number of layer types", len(types), maxLayers) != len(types) {
		return nil
	}
	return types
}

func nemotronMixer(k *keys, c *parts.Config, layer int, layerType string) parts.Branch {
	switch cmp.Or(olderLayerTypes[layerType], layerType) {
	case linearAttention:
		return nemotronMamba(k, c)
	case fullAttention:
		attention := k.attention(c, layer)
		attention.Module = "mixer"
		return attention
	case "mlp":
		return nemotronMLP(k, c)
	case "moe":
		return k.checkMixture(c, nemotronMixture(k, c))
	}
	k.unsupported("layer type %q", layerType)
	return nil
}

func nemotronMamba(k *keys, c *parts.Config) parts.MambaSpec {
	k.requireSiLU("mamba_hidden_act")
	// Where a setting has an older key too, that wins.
	mamba := parts.MambaSpec{
		Module:          "mixer",
		Heads:           k.size("mamba_num_heads", 128, maxScanHeads),
		HeadDim:         k.scanDim("mamba_head_dim", 64),
		Groups:          k.size("mamba_n_groups", k.size("n_groups", 8, maxScanHeads), maxScanHeads),
		StateSize:       k.scanDim("ssm_state_size", 128),
		Taps:            k.size("mamba_d_conv", k.size("conv_kernel", 4, maxTaps), maxTaps),
		Bias:            get(k, "use_bias", false),
		ConvolutionBias: get(k, "mamba_conv_bias", get(k, "use_conv_bias", true)),
		MinStep:         get(k, "mamba_dt_min", get(k, "time_step_min", 0.001)),
		Norm:            *c.Norm("norm"),
	}
	if mamba.Heads%mamba.Groups != 0 {
		k.refuse("n_groups (%d) must divide mamba_num_heads (%d)", mamba.Groups, mamba.Heads)
	}
	return mamba
}

func nemotronMLP(k *keys, c *parts.Config) parts.MLPSpec {
	require(k, "mlp_hidden_act", "relu2")
	return parts.MLPSpec{
		Names: nemotronMLPNames, Width: c.Intermediate, Bias: get(k, "mlp_bias", false),
		Activation: parts.SquaredReLU{},
	}
}

// nemotronMixture routes as DeepSeek-V3 does.
func nemotronMixture(k *keys, c *parts.Config) parts.MixtureSpec {
	require(k, "mlp_bias", false)
	require(k, "n_shared_experts", 1) // transformers always has one
	mixture, mlp := deepSeekMixture(k, c, 8), nemotronMLP(k, c)
	mixture.Names, mixture.Activation = mlp.Names, mlp.Activation
	mixture.Shared.Width = k.size("moe_shared_expert_intermediate_size", 7688, maxWidth)
	if get[*int](k, "moe_latent_size", nil) != nil {
		mixture.Latent = k.size("moe_latent_size", 0, maxWidth)
	}
	return mixture
}
