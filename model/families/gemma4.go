package families

import (
	"maps"
	"math"
	"slices"
	"strconv"

	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/tensor"
)

// gemma4 is Gemma 4's text model. Its full layers have wider heads than its sliding ones, and its last layers may
// reuse the keys and values of earlier ones. The small models add per-layer inputs, and one has experts beside the MLP.
var gemma4 = family{
	defaults:       gemma4Defaults(512),
	perLayerConfig: true,
	fusedExperts:   &gemma4Experts,
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		return gemma4Spec(k, c, gemma4Mixture(k, c), gemma4PerLayerInputs(k, c))
	},
}

// gemma4Unified is the same model without experts or per-layer inputs.
var gemma4Unified = family{
	defaults:       gemma4Defaults(1024),
	perLayerConfig: true,
	spec:           func(k *keys, c *parts.Config) *parts.Spec { return gemma4Spec(k, c, nil, nil) },
}

// gemma4Experts lie directly in the block.
var gemma4Experts = parts.MLPNames{Gate: "gate_proj", Up: "up_proj", Down: "down_proj"}

func gemma4Defaults(window int) map[string]any {
	return map[string]any{
		"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
		"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "hidden_size_per_layer_input": 256,
		"max_position_embeddings": 131072, "sliding_window": window, "tie_word_embeddings": true,
	}
}

func gemma4Spec(k *keys, c *parts.Config, mixture *parts.MixtureSpec, inputs *parts.PerLayerInputs) *parts.Spec {
	require(k, "hidden_activation", "gelu_pytorch_tanh")
	require(k, "use_bidirectional_attention", "vision") // which leaves text causal
	require[any](k, "attn_logit_softcapping", nil)      // transformers ignores it, but vLLM does not

	attentions := gemma4Attentions(k, c)
	sharedChannels := gemma4ShareKeys(k, attentions)
	spec := c.Assemble(func(layer int) parts.BlockSpec {
		mlp := c.MLP()
		mlp.Activation = parts.GeGLU{}
		if attentions[layer].Shared.Takes && get(k, "use_double_wide_mlp", false) {
			mlp.Width *= 2
		}
		block := parts.BlockSpec{
			{Pre: c.Norm("input_layernorm"), Branch: attentions[layer], Post: c.Norm("post_attention_layernorm")},
			gemma4FeedForward(c, mlp, mixture),
		}
		if inputs != nil {
			block = append(block, parts.Sublayer{Branch: *inputs, Post: c.Norm("post_per_layer_input_norm")})
		}
		return append(block, parts.Sublayer{Branch: parts.LayerScalar{}})
	})
	spec.EmbeddingScale = math.Sqrt(float64(c.Hidden))
	spec.SharedChannels, spec.PerLayerInputs = sharedChannels, inputs
	spec.LogitCap = k.softCap("final_logit_softcapping")
	return spec
}

// gemma4Attentions returns each layer's attention, as if none shared its keys.
func gemma4Attentions(k *keys, c *parts.Config) []parts.AttentionSpec {
	size := k.windowSize()
	if size == 0 {
		k.refuse("sliding_window must be set")
	}
	c.Windows = k.windows(c.Layers, size, func(layer int) bool { return (layer+1)%6 != 0 })
	c.Windows[c.Layers-1] = 0 // whatever layer_types says
	fullRoPE, slidingRoPE := gemma4RoPE(k)

	attentions := make([]parts.AttentionSpec, c.Layers)
	for layer, heads := range gemma4Heads(k, c) {
		own := *c
		own.HeadDim, own.KVHeads, own.RoPE = heads.dim, heads.keys, slidingRoPE
		isFull := c.Windows[layer] == 0
		if isFull {
			own.RoPE = fullRoPE
		}
		attention := k.normedAttention(&own, layer)
		attention.ScoreScale = 1
		attention.ValueNorm = &parts.Norm{Epsilon: c.NormEpsilon}
		attention.KeysAreValues = isFull && get(k, "attention_k_eq_v", false)
		attentions[layer] = attention
	}
	return attentions
}

// gemma4Head is the size of a layer's heads, and the number of its key heads.
type gemma4Head struct{ dim, keys int }

// gemma4Heads reads per_layer_config, as transformers saves it. Without that key, as in the published
// configs, it reads those for full layers.
func gemma4Heads(k *keys, c *parts.Config) []gemma4Head {
	heads := slices.Repeat([]gemma4Head{{c.HeadDim, c.KVHeads}}, c.Layers)
	if _, isPresent := k.config.Raw("per_layer_config"); !isPresent {
		full := gemma4Head{get(k, "global_head_dim", 512), c.KVHeads}
		if get(k, "attention_k_eq_v", false) {
			full.keys = get(k, "num_global_key_value_heads", c.KVHeads)
		}
		for layer, window := range c.Windows {
			if window == 0 {
				heads[layer] = full
			}
		}
		return heads
	}

	for _, overrides := range get[map[string]map[string]any](k, "per_layer_config", nil) {
		for _, key := range slices.Sorted(maps.Keys(overrides)) {
			if key != "head_dim" && key != "num_key_value_heads" {
				k.unsupported("%s in per_layer_config", key)
			}
		}
	}
	for number, overrides := range get[map[string]map[string]int](k, "per_layer_config", nil) {
		layer, err := strconv.Atoi(number)
		if err != nil || layer < 0 || layer >= c.Layers {
			k.refuse("per_layer_config has an entry %q, which is none of the %d layers", number, c.Layers)
			continue
		}
		if dim, isSet := overrides["head_dim"]; isSet {
			heads[layer].dim = dim
		}
		if count, isSet := overrides["num_key_value_heads"]; isSet {
			heads[layer].keys = count
		}
	}
	return heads
}

// gemma4ShareKeys makes each of the last num_kv_shared_layers take the keys and values of the last other layer
// with the same window. It returns the number of channels that those take in the state.
func gemma4ShareKeys(k *keys, attentions []parts.AttentionSpec) (channels int) {
	takers := get(k, "num_kv_shared_layers", 0)
	if takers < 0 || takers >= len(attentions) {
		k.refuse("num_kv_shared_layers is %d, but must be between 0 and %d", takers, len(attentions)-1)
		return 0
	}
	firstTaker, givers := len(attentions)-takers, map[int]*parts.AttentionSpec{}
	for layer := range attentions {
		attention := &attentions[layer]
		giver := givers[attention.Window]
		switch {
		case layer < firstTaker:
			givers[attention.Window] = attention
		case giver == nil:
			k.refuse("num_kv_shared_layers leaves layer %d no earlier layer of its type to share keys with", layer)
		case giver.HeadDim != attention.HeadDim || giver.KVHeads != attention.KVHeads:
			k.refuse("per_layer_config gives layer %d other heads than the layer whose keys it shares", layer)
		default:
			if !giver.Shared.Gives {
				giver.Shared = parts.SharedKeys{Gives: true, First: channels}
				channels += giver.SharedChannels()
			}
			attention.Shared, attention.KeyNorm = parts.SharedKeys{Takes: true, First: giver.Shared.First}, nil
		}
	}
	return channels
}

// gemma4RoPE reads rope_parameters, which are nested by layer type.
func gemma4RoPE(k *keys) (full, sliding parts.RoPE) {
	for _, flat := range []string{"rope_scaling", "rope_theta", "partial_rotary_factor"} {
		require[any](k, flat, nil)
	}
	if get[map[string]any](k, "rope_parameters", nil) == nil {
		return k.proportionalRoPE(ropeObject{Theta: new(1e6), RotatedShare: new(0.25)}), k.ropeFrom(ropeObject{}, 1e4)
	}
	byType := get(k, "rope_parameters", ropeObject{})
	if byType.FullLayers == nil || byType.SlidingLayers == nil {
		k.unsupported("rope_parameters that lack full_attention or sliding_attention")
		return full, sliding
	}
	objects := get[map[string]ropeObject](k, "rope_parameters", nil)
	read := func(layerType string) parts.RoPE {
		object := objects[layerType]
		if object.Theta == nil {
			k.refuse("rope_parameters has no rope_theta for %s", layerType)
		}
		if object.Kind == "proportional" {
			return k.proportionalRoPE(object)
		}
		return k.ropeFrom(object, 0)
	}
	return read("full_attention"), read("sliding_attention")
}

// proportionalRoPE is linear RoPE in which only the fastest pairs turn.
func (k *keys) proportionalRoPE(object ropeObject) parts.RoPE {
	share := valueOr(object.RotatedShare, 1)
	if !(share >= 0 && share <= 1) {
		k.refuse("partial_rotary_factor is %v, but must be between 0 and 1", share)
	}
	rope := k.ropeFrom(ropeObject{Kind: "linear", Theta: object.Theta, Factor: new(valueOr(object.Factor, 1))}, 0)
	rope.Kind, rope.TurningShare = "proportional", share
	return rope
}

func gemma4FeedForward(c *parts.Config, mlp parts.MLPSpec, mixture *parts.MixtureSpec) parts.Sublayer {
	pre, post := c.Norm("pre_feedforward_layernorm"), c.Norm("post_feedforward_layernorm")
	if mixture == nil {
		return parts.Sublayer{Pre: pre, Branch: mlp, Post: post}
	}
	return parts.Sublayer{Post: post, Branch: parts.MLPAndExperts{
		MLP: mlp, MLPPre: pre, MLPPost: c.Norm("post_feedforward_layernorm_1"),
		Mixture:     *mixture,
		ExpertsPre:  c.Norm("pre_feedforward_layernorm_2"),
		ExpertsPost: c.Norm("post_feedforward_layernorm_2"),
		RouterPre:   &parts.Norm{Weight: "router.scale", Epsilon: c.NormEpsilon},
		ExpertScale: "router.per_expert_scale",
	}}
}

// gemma4Mixture returns nil for a model without experts.
func gemma4Mixture(k *keys, c *parts.Config) *parts.MixtureSpec {
	if !get(k, "enable_moe_block", false) {
		return nil
	}
	return new(k.checkMixture(c, parts.MixtureSpec{
		Names: gemma4Experts, Router: "router.proj", Activation: parts.GeGLU{},
		Count: get(k, "num_experts", 0), Width: get(k, "moe_intermediate_size", 0),
		Rule: tensor.RoutingRule{PerToken: k.size("top_k_experts", 0, maxExperts), Normalize: true},
	}))
}

// gemma4PerLayerInputs returns nil for a model that has none.
func gemma4PerLayerInputs(k *keys, c *parts.Config) *parts.PerLayerInputs {
	if get(k, "hidden_size_per_layer_input", 0) == 0 {
		return nil
	}
	inputs := &parts.PerLayerInputs{
		Vocabulary: k.size("vocab_size_per_layer_input", 262144, maxWidth),
		Width:      k.size("hidden_size_per_layer_input", 0, maxWidth/c.Layers),
		Norm:       c.Norm("per_layer_projection_norm"),
		Activation: parts.GeGLU{},
	}
	if inputs.Vocabulary < c.Vocabulary {
		k.unsupported("vocab_size_per_layer_input %d, which is less than vocab_size", inputs.Vocabulary)
	}
	return inputs
}
