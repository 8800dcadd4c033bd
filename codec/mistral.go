package codec

import (
	"cmp"
	"maps"
	"regexp"
	"slices"

	"github.com/requant-project/requant/formats/checkpoint"
)

// Mistral's own files name their weights otherwise than transformers does, and pair neighbouring rows of
// each query and key head for RoPE where transformers pairs its halves.

const mistralParams = "params.json"

var (
	mistralLayer = regexp.MustCompile(`^(layers\.\d+\.)?(.*)\.weight$`)

	mistralModules = map[string]string{"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
	mistralInLayer = map[string]string{
		"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
		"attention.wq": "self_attn.q_proj", "attention.wk": "self_attn.k_proj", "attention.wv": "self_attn.v_proj", "attention.wo": "self_attn.o_proj",
		"feed_forward.w1": "mlp.gate_proj", "feed_forward.w2": "mlp.down_proj", "feed_forward.w3": "mlp.up_proj",
	}
	// mistralKeys maps the keys of params.json to those of config.json.
	mistralKeys = map[string]string{
		"dim": "hidden_size", "hidden_dim": "intermediate_size", "n_layers": "num_hidden_layers", "head_dim": "head_dim",
		"n_heads": "num_attention_heads", "n_kv_heads": "num_key_value_heads", "norm_eps": "rms_norm_eps", "vocab_size": "vocab_size",
		"rope_theta": "rope_theta", "sliding_window": "sliding_window", "tied_embeddings": "tie_word_embeddings",
		"max_position_embeddings": "max_position_embeddings", "max_seq_len": "max_position_embeddings",
	}
)

// translateMistral gives a dense text model in Mistral's own format the names, row order and config of
// transformers. Any other model, and one with a tensor or setting that has no translation, stays as it is.
func (m *Model) translateMistral() error {
	if _, isNative := m.byName["tok_embeddings.weight"]; !isNative {
		return nil
	}
	config, err := m.mistralConfig()
	var hidden, heads, headSize int
	_, _ = config.Get("hidden_size", &hidden) // a config that lacks these is not translated
	_, _ = config.Get("num_attention_heads", &heads)
	_, _ = config.Get("head_dim", &headSize)
	if headSize = cmp.Or(headSize, hidden/max(heads, 1)); err != nil || headSize < 2 || headSize%2 != 0 {
		return err
	}
	weights, byName := slices.Clone(m.weights), map[string]*Weight{}
	for i, native := range weights {
		if weights[i] = translated(native, headSize); weights[i] == nil {
			return nil
		}
		byName[weights[i].Name] = weights[i]
	}
	m.Checkpoint.Config, m.weights, m.byName, m.isTranslated = config, weights, byName, true
	return nil
}

// translated returns nil for a weight that has no translation.
func translated(native *Weight, headSize int) *Weight {
	match, weight := mistralLayer.FindStringSubmatch(native.Name), *native
	if match == nil || !native.IsFloat() {
		return nil
	}
	prefix, module := "", mistralModules[match[2]]
	if match[1] != "" {
		prefix, module = "model."+match[1], mistralInLayer[match[2]]
	}
	weight.Name = prefix + module + weightSuffix
	if match[2] == "attention.wq" || match[2] == "attention.wk" {
		fp8, isFP8 := native.storage.(fp8Storage)
		if len(native.Shape) != 2 || native.Shape[0]%headSize != 0 || native.IsPacked() && (!isFP8 || fp8.block != nil) {
			return nil
		}
		weight.interleavedHead = headSize
	}
	if module == "" {
		return nil
	}
	return &weight
}

// mistralConfig returns the folder's config.json if it is a Mistral's, else one made from params.json, else nil.
func (m *Model) mistralConfig() (*checkpoint.Config, error) {
	if config := m.Checkpoint.Config; config != nil {
		var family string
		if _, err := config.Get("model_type", &family); err != nil || family != "mistral" {
			return nil, nil //nolint:nilerr // then it is no Mistral
		}
		return config, nil
	}
	params, err := readSideFile(m.Checkpoint, mistralParams)
	if params == nil {
		return nil, err
	}
	// Without a value transformers would assume a window, and Mistral's code none.
	keys := map[string]any{"architectures": []string{"MistralForCausalLM"}, "model_type": "mistral", "sliding_window": nil, "rope_theta": 1e6}
	for _, key := range params.Keys() {
		switch raw, _ := params.Raw(key); {
		case key == "quantization" || string(raw) == "null":
		case mistralKeys[key] == "" || raw[0] == '[':
			return nil, nil
		default:
			keys[mistralKeys[key]] = raw
		}
	}
	config := &checkpoint.Config{}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		if err := config.Set(key, keys[key]); err != nil {
			return nil, err
		}
	}
	return config, nil
}

// deinterleaved returns a copy of a matrix in which row 2j+p of each head has become row p*headSize/2+j.
func deinterleaved[T any](values []T, rows, headSize int) []T {
	result, width := make([]T, len(values)), len(values)/max(rows, 1)
	for row := range rows {
		within := row % headSize
		copy(result[(row-within+within%2*headSize/2+within/2)*width:], values[row*width:][:width])
	}
	return result
}
