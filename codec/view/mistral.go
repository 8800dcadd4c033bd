package view

import (
	"cmp"
	"maps"
	"regexp"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/checkpoint"
)

// Mistral's own files name their weights otherwise than transformers does, and pair neighbouring rows of
// each query and key head for RoPE where transformers pairs its halves.

// MistralParams is the file that holds the config of a model in Mistral's own format.
const MistralParams = "params.json"

var (
	mistralLayer = regexp.MustCompile(`^(layers\.\d+\.)?(.*)\.weight$`)

	mistralModules = map[string]string{"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
	mistralInLayer = map[string]string{
		"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
		"attention.wq": "self_attn.q_proj", "attention.wk": "self_attn.k_proj",
		"attention.wv": "self_attn.v_proj", "attention.wo": "self_attn.o_proj",
		"feed_forward.w1": "mlp.gate_proj", "feed_forward.w2": "mlp.down_proj", "feed_forward.w3": "mlp.up_proj",
	}
	// mistralKeys maps the keys of params.json to those of config.json.
	mistralKeys = map[string]string{
		"dim": "hidden_size", "hidden_dim": "intermediate_size", "n_layers": "num_hidden_layers", "head_dim": "head_dim",
		"n_heads": "num_attention_heads", "n_kv_heads": "num_key_value_heads", "norm_eps": "rms_norm_eps",
		"vocab_size": "vocab_size", "rope_theta": "rope_theta", "sliding_window": "sliding_window",
		"tied_embeddings":         "tie_word_embeddings",
		"max_position_embeddings": "max_position_embeddings", "max_seq_len": "max_position_embeddings",
	}
)

// FromMistral gives a dense text model in Mistral's own format the names, row order and config of
// transformers. Any other model, and one with a tensor or setting that has no translation, stays as it is.
func FromMistral(m *codec.Model) (*codec.Model, error) {
	if _, isNative := m.Weight("tok_embeddings.weight"); !isNative {
		return m, nil
	}
	config, err := mistralConfig(m)
	if err != nil {
		return nil, err
	}
	var hidden, heads, headSize int
	_, _ = config.Get("hidden_size", &hidden) // a config that lacks these is not translated
	_, _ = config.Get("num_attention_heads", &heads)
	_, _ = config.Get("head_dim", &headSize)
	headSize = cmp.Or(headSize, hidden/max(heads, 1))
	if headSize < 2 || headSize%2 != 0 {
		return m, nil
	}
	var weights []*codec.Weight
	for _, native := range m.Weights() {
		weight, isTranslated := translate(native, headSize)
		if !isTranslated {
			return m, nil
		}
		weights = append(weights, weight)
	}
	view := m.WithWeights(weights)
	view.Checkpoint.Config = config
	view.IsTranslated = true
	return view, nil
}

// translate reports false for a weight that has no translation.
func translate(native *codec.Weight, headSize int) (*codec.Weight, bool) {
	match := mistralLayer.FindStringSubmatch(native.Name)
	if match == nil || !native.IsFloat() {
		return nil, false
	}
	prefix, module := "", mistralModules[match[2]]
	if match[1] != "" {
		prefix, module = "model."+match[1], mistralInLayer[match[2]]
	}
	if module == "" {
		return nil, false
	}
	weight := native.Renamed(prefix + module + codec.WeightSuffix)
	if match[2] != "attention.wq" && match[2] != "attention.wk" {
		return weight, true
	}
	if len(weight.Shape) != 2 || weight.Shape[0]%headSize != 0 {
		return nil, false
	}
	// Row p*headSize/2+j of each head is stored as its row 2j+p.
	return weight.ReorderRows(func(row int) int {
		within, half := row%headSize, headSize/2
		return row - within + 2*(within%half) + within/half
	})
}

// mistralConfig returns the folder's config.json if it is a Mistral's, else one made from params.json, else nil.
func mistralConfig(m *codec.Model) (*checkpoint.Config, error) {
	if config := m.Checkpoint.Config; config != nil {
		var family string
		if _, err := config.Get("model_type", &family); err != nil || family != "mistral" {
			return nil, nil //nolint:nilerr // then it is no Mistral
		}
		return config, nil
	}
	params, err := m.Checkpoint.ReadObject(MistralParams)
	if params == nil {
		return nil, err
	}
	// Without a value transformers would assume a window, and Mistral's code none.
	keys := map[string]any{
		"architectures": []string{"MistralForCausalLM"}, "model_type": "mistral", "sliding_window": nil, "rope_theta": 1e6,
	}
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
