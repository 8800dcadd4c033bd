package model

import "fmt"

// Differences lists the settings in which other computes something else than c, each
// as "key: ours vs theirs". Spelling, defaults written out and unused keys do not count.
// Nor does untying the embeddings, which only stores the head apart; tying them does,
// since some loaders then discard a stored head.
func (c *Config) Differences(other *Config) []string {
	var differences []string
	compare := func(key string, ours, theirs any) {
		if ours != theirs {
			differences = append(differences, fmt.Sprintf("%s: %v vs %v", key, ours, theirs))
		}
	}
	compare("vocab_size", c.Vocabulary, other.Vocabulary)
	compare("hidden_size", c.Hidden, other.Hidden)
	compare("intermediate_size", c.Intermediate, other.Intermediate)
	compare("num_hidden_layers", c.Layers, other.Layers)
	compare("num_attention_heads", c.Heads, other.Heads)
	compare("num_key_value_heads", c.KVHeads, other.KVHeads)
	compare("head_dim", c.HeadDim, other.HeadDim)
	compare("rms_norm_eps", c.NormEpsilon, other.NormEpsilon)
	compare("mlp_bias", c.MLPBias, other.MLPBias)
	compare("attention_bias", c.OutputBias, other.OutputBias)
	c.Latent.compare(other.Latent, compare)
	c.Experts.compare(other.Experts, compare)
	if (c.Latent == nil) != (other.Latent == nil) || c.QKNorm != other.QKNorm || (c.QKVBias != other.QKVBias && c.OutputBias == other.OutputBias) {
		compare("model_type", c.Family, other.Family)
	}
	if other.TiedEmbeddings {
		compare("tie_word_embeddings", c.TiedEmbeddings, other.TiedEmbeddings)
	}
	for layer := range min(c.Layers, other.Layers) {
		if c.Windows[layer] != other.Windows[layer] {
			compare("sliding_window", describeWindow(c.Windows[layer], layer), describeWindow(other.Windows[layer], layer))
			break
		}
	}

	ours, theirs := c.RoPE, other.RoPE
	compare("rope_theta", ours.Theta, theirs.Theta)
	compare("rope_type", ours.Kind, theirs.Kind)
	if ours.Kind != theirs.Kind {
		return differences
	}
	contextKey := "original_max_position_embeddings"
	if ours.Kind == "dynamic" {
		contextKey = "max_position_embeddings"
	}
	compare(contextKey, ours.Context, theirs.Context)
	compare("factor", ours.Factor, theirs.Factor)
	compare("low_freq_factor", ours.LowFrequency, theirs.LowFrequency)
	compare("high_freq_factor", ours.HighFrequency, theirs.HighFrequency)
	compare("beta_slow", ours.BetaSlow, theirs.BetaSlow)
	compare("beta_fast", ours.BetaFast, theirs.BetaFast)
	compare("truncate", ours.Truncate, theirs.Truncate)
	compare("attention_factor", float32(ours.Amplitude), float32(theirs.Amplitude))
	return differences
}

func (l *Latent) compare(other *Latent, compare func(key string, ours, theirs any)) {
	if l == nil || other == nil {
		return
	}
	compare("q_lora_rank", l.QueryRank, other.QueryRank)
	compare("kv_lora_rank", l.KeyRank, other.KeyRank)
	compare("qk_nope_head_dim", l.PlainDim, other.PlainDim)
	compare("qk_rope_head_dim", l.RotaryDim, other.RotaryDim)
	compare("v_head_dim", l.ValueDim, other.ValueDim)
	compare("rope_interleave", l.Interleaved, other.Interleaved)
	compare("mscale_all_dim's factor on the scores", float32(l.Sharpness), float32(other.Sharpness))
}

func (e *Experts) compare(other *Experts, compare func(key string, ours, theirs any)) {
	if e == nil || other == nil {
		compare("having experts", e != nil, other != nil)
		return
	}
	compare("the number of experts", e.Count, other.Count)
	compare("moe_intermediate_size", e.Intermediate, other.Intermediate)
	compare("n_shared_experts", e.Shared, other.Shared)
	compare("num_experts_per_tok", e.Rule.PerToken, other.Rule.PerToken)
	compare("n_group", e.Rule.Groups, other.Rule.Groups)
	compare("topk_group", e.Rule.KeptGroups, other.Rule.KeptGroups)
	compare("norm_topk_prob", e.Rule.Normalize, other.Rule.Normalize)
	compare("routed_scaling_factor", e.Rule.Scale, other.Rule.Scale)
	for layer := range min(len(e.Sparse), len(other.Sparse)) {
		if e.Sparse[layer] != other.Sparse[layer] {
			compare(fmt.Sprintf("having experts in layer %d", layer), e.Sparse[layer], other.Sparse[layer])
			break
		}
	}
}

func describeWindow(size, layer int) string {
	if size == 0 {
		return fmt.Sprintf("none in layer %d", layer)
	}
	return fmt.Sprintf("%d in layer %d", size, layer)
}
