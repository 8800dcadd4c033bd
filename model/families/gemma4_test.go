package families_test

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/families"
	. "github.com/requant-project/requant/model/modeltest"
)

func TestGemma4SettingsAreNeverIgnored(t *testing.T) {
	isUnsupported := func(err error) bool { return errors.Is(err, families.ErrUnsupported) }
	for _, test := range []struct {
		key   string
		value any
		is    func(error) bool
	}{
		{"hidden_activation", "gelu", isUnsupported},
		{"use_bidirectional_attention", "all", isUnsupported},
		{"attn_logit_softcapping", 50, isUnsupported},
		{"rope_theta", 5, isUnsupported},
		{"rope_scaling", Keys{"rope_type": "linear", "factor": 8}, isUnsupported},
		{"rope_parameters", Keys{"rope_theta": 5}, isUnsupported},
		{"per_layer_config", Keys{"1": Keys{"intermediate_size": 8}}, isUnsupported},
		{"vocab_size_per_layer_input", 39, isUnsupported},
		{"rope_parameters", Keys{"full_attention": Keys{}, "sliding_attention": Keys{}}, job.IsRefusal},
		{"per_layer_config", Keys{"2": Keys{"head_dim": 8}}, job.IsRefusal},
		{"per_layer_config", Keys{"1": Keys{"head_dim": 12}}, job.IsRefusal},
		{"num_kv_shared_layers", 2, job.IsRefusal},
		{"hidden_size_per_layer_input", -1, job.IsRefusal},
		{"top_k_experts", nil, job.IsRefusal},
		{"sliding_window", nil, job.IsRefusal},
		{"final_logit_softcapping", -1, job.IsRefusal},
	} {
		_, err := families.Parse(Config(t, Gemma4(Keys{test.key: test.value})))
		if !test.is(err) || !strings.Contains(err.Error(), test.key) {
			t.Errorf("%s %v: got %v", test.key, test.value, err)
		}
	}
	// The last layer is full, and so finds no keys of its kind.
	if _, err := families.Parse(Config(t, Gemma4(Keys{"layer_types": nil}))); !job.IsRefusal(err) {
		t.Errorf("got %v", err)
	}
}

func TestGemma4ConfigsDifferBySettingsAndNotBySpelling(t *testing.T) {
	base := Must(families.Parse(Config(t, Gemma4(Keys{"num_global_key_value_heads": 1}))))(t)
	diff := func(keys Keys) []string { return base.Diff(Must(families.Parse(Config(t, Gemma4(keys))))(t)) }
	heads := Keys{"head_dim": 16, "num_key_value_heads": 1}
	resaved := diff(Keys{
		"global_head_dim": nil, "per_layer_config": Keys{"00": heads, "01": heads},
		"rope_parameters": Keys{
			"full_attention":    Keys{"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
			"sliding_attention": Keys{"rope_type": "default", "rope_theta": 1e4},
		},
	})
	if len(resaved) > 0 {
		t.Errorf("the resaved config differs in %q", resaved)
	}
	changes := Keys{"num_kv_shared_layers": 0, "attention_k_eq_v": false, "hidden_size_per_layer_input": 8}
	for key, value := range changes {
		lines := diff(Keys{"num_global_key_value_heads": 1, key: value})
		if !slices.ContainsFunc(lines, func(line string) bool { return strings.HasPrefix(line, key) }) {
			t.Errorf("%s %v: got %q", key, value, lines)
		}
	}
}
