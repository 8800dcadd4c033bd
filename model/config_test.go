package model_test

import (
	"errors"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/parts"
)

func parse(t testing.TB, keys Keys) *model.Spec {
	t.Helper()
	return Must(model.ParseConfig(Config(t, keys)))(t)
}

func isUnsupported(err error) bool { return errors.Is(err, model.ErrUnsupported) }

func TestUnsupportedSettingsAreNamed(t *testing.T) {
	for cause, keys := range map[string]Keys{
		"gpt2":                    {"model_type": "gpt2", "hidden_size": "any"},
		"without a model_type":    {"model_type": nil},
		"QuestionAnswering":       {"architectures": []string{"LlamaForQuestionAnswering"}},
		"gelu":                    {"hidden_act": "gelu"},
		"is_causal":               {"is_causal": false},
		"head_dim 514":            {"head_dim": 514},
		"longrope":                {"rope_scaling": Keys{"type": "longrope"}},
		"rotary_factor 0.5":       {"partial_rotary_factor": 0.5},
		"rotary_factor 0.25":      {"rope_parameters": Keys{"partial_rotary_factor": 0.25}},
		"rope_interleaved":        {"rope_interleaved": true},
		"settings per layer type": {"rope_parameters": Keys{"full_attention": Keys{"rope_theta": 5}}},
		"linear_attention":        {"model_type": "qwen3", "layer_types": []string{"linear_attention", "full_attention"}},
		"per_layer_config":        {"per_layer_config": Keys{"1": Keys{"head_dim": 4}}},
	} {
		_, err := model.ParseConfig(Config(t, keys))
		if !isUnsupported(err) || job.IsRefusal(err) || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v", cause, err)
		}
	}
	if _, err := model.ParseConfig(nil); !isUnsupported(err) {
		t.Errorf("no config: got %v", err)
	}
}

func TestSenselessValuesAreRefused(t *testing.T) {
	for key, keys := range map[string]Keys{
		"hidden_size":             {"hidden_size": nil},
		"vocab_size":              {"vocab_size": "many"},
		"num_attention_heads":     {"num_attention_heads": 0},
		"num_hidden_layers":       {"num_hidden_layers": math.MaxInt64},
		"num_key_value_heads (3)": {"num_key_value_heads": 3},
		"num_key_value_heads (0)": {"num_key_value_heads": 0},
		"head_dim":                {"head_dim": 7},
		"rms_norm_eps":            {"rms_norm_eps": -1},
		"rope_theta":              {"rope_theta": 0},
		"rope_scaling":            {"rope_scaling": "linear"},
		"factor":                  {"rope_scaling": Keys{"type": "linear"}},
		"low_freq_factor":         {"rope_scaling": Keys{"type": "llama3", "factor": 8}},
		"beta_fast":               {"rope_scaling": Keys{"type": "yarn", "factor": 8, "beta_slow": 64}},
		"context length":          {"rope_scaling": Keys{"type": "yarn", "original_max_position_embeddings": 0}},
		"sliding_window":          {"model_type": "mistral", "sliding_window": -4},
		"layer_types":             {"model_type": "qwen2", "layer_types": []string{"full_attention"}},
	} {
		_, err := model.ParseConfig(Config(t, keys))
		if !job.IsRefusal(err) || isUnsupported(err) || !strings.Contains(err.Error(), key) {
			t.Errorf("%s: got %v", key, err)
		}
	}
}

func TestNumbersThatAreNotFiniteAreRefused(t *testing.T) {
	for _, number := range []string{"NaN", "Infinity"} {
		text := strings.Replace(string(Config(t, Keys{"rope_theta": 777}).Bytes()), "777", number, 1)
		if _, err := model.ParseConfig(Must(checkpoint.ParseConfig([]byte(text)))(t)); !job.IsRefusal(err) {
			t.Errorf("rope_theta %s: got %v", number, err)
		}
	}
}

func TestAbsentKeysTakeTheFamilysDefaults(t *testing.T) {
	for family, want := range map[string][3]int{
		"llama": {64, 2, 0}, "mistral": {8, 2, 4096}, "qwen2": {32, 2, 0}, "qwen3": {32, 128, 0},
	} {
		file := Config(t, Keys{"model_type": family, "num_attention_heads": 64, "hidden_size": 128})
		file.Delete("num_key_value_heads")
		c := Must(model.ParseConfig(file))(t)
		attention := c.Blocks[0][0].Branch.(parts.AttentionSpec)
		if got := [3]int{attention.KVHeads, attention.HeadDim, attention.Window}; got != want {
			t.Errorf("%s: KV heads, head size and window are %v, want %v", family, got, want)
		}
	}
}

func TestDifferences(t *testing.T) {
	yarn := func(factor float64) Keys { return Keys{"rope_scaling": Keys{"type": "yarn", "factor": factor}} }
	for _, test := range []struct {
		ours, theirs Keys
		want         []string
	}{
		{nil, Keys{"head_dim": 8, "rope_theta": 1e4, "rms_norm_eps": 1e-6, "max_position_embeddings": 9,
			"use_cache": false}, nil},
		{yarn(4), Keys{"rope_parameters": Keys{"rope_type": "yarn", "factor": 4, "beta_fast": 32, "rope_theta": 1e4}}, nil},
		{nil, Keys{"model_type": "mistral", "sliding_window": nil}, nil},
		{Keys{"tie_word_embeddings": true}, nil, nil},
		{nil, Keys{"tie_word_embeddings": true}, []string{"tie_word_embeddings"}},
		{Keys{"rope_theta": 5e5}, Keys{"rope_parameters": Keys{"rope_theta": 1e4}}, []string{"rope_theta"}},
		{nil, yarn(4), []string{"rope_type", "factor", "max_position_embeddings or its original", "beta_slow", "beta_fast",
			"truncate", "attention_factor"}},
		{yarn(2), yarn(4), []string{"factor", "attention_factor"}},
		{nil, Keys{"rms_norm_eps": 1e-5, "attention_bias": true}, []string{"rms_norm_eps", "attention_bias"}},
		{nil, Keys{"model_type": "qwen2"}, []string{"model_type", "attention_bias"}},
		{nil, Keys{"model_type": "mistral", "num_hidden_layers": 3},
			[]string{"model_type", "num_hidden_layers", "sliding_window"}},
	} {
		var keys []string
		for _, difference := range parse(t, test.ours).Diff(parse(t, test.theirs)) {
			key, _, _ := strings.Cut(difference, ":")
			keys = append(keys, key)
		}
		if !slices.Equal(keys, test.want) {
			t.Errorf("%v against %v: got %v, want %v", test.ours, test.theirs, keys, test.want)
		}
	}
}

func TestFusedLinearsShareAModule(t *testing.T) {
	var got []string
	for _, linear := range parse(t, nil).Linears() {
		if linear.Layer == 1 {
			got = append(got, strings.ReplaceAll(linear.Module+" "+linear.Fused, "model.layers.1.", ""))
		}
	}
	want := []string{
		"self_attn.q_proj self_attn.qkv_proj", "self_attn.k_proj self_attn.qkv_proj", "self_attn.v_proj self_attn.qkv_proj",
		"self_attn.o_proj ", "mlp.gate_proj mlp.gate_up_proj", "mlp.up_proj mlp.gate_up_proj", "mlp.down_proj ",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestFlopsPerToken(t *testing.T) {
	const weights = 40*32 + 2*(2*32*32+2*16*32+3*48*32)
	// Four queries see 1, 2, 3 and 4 keys, or under a window of two, 1, 2, 2 and 2.
	for window, meanKeys := range map[any]float64{nil: 2.5, 2: 1.75} {
		got := parse(t, Keys{"model_type": "mistral", "sliding_window": window}).FlopsPerToken(4)
		if want := 2 * (weights + 2*2*32*meanKeys); got != want {
			t.Errorf("window %v: got %v, want %v", window, got, want)
		}
	}
}

func FuzzParseConfig(f *testing.F) {
	f.Add(Config(f, Keys{"rope_scaling": Keys{"type": "yarn", "factor": 4}}).Bytes())
	f.Add(Config(f, Keys{"model_type": "qwen3", "use_sliding_window": true, "max_window_layers": 1}).Bytes())
	f.Fuzz(func(t *testing.T, text []byte) {
		file, err := checkpoint.ParseConfig(text)
		if err != nil {
			return
		}
		c, err := model.ParseConfig(file)
		if err != nil {
			if job.IsRefusal(err) == isUnsupported(err) {
				t.Fatalf("neither refused nor unsupported: %v", err)
			}
			return
		}
		if differences := c.Diff(c); len(differences) > 0 || !(c.FlopsPerToken(8) > 0) {
			t.Fatalf("%+v differs from itself in %v, or costs nothing", c, differences)
		}
	})
}
