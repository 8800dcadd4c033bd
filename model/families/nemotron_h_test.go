package families_test

import (
	"slices"
	"testing"

	. "github.com/requant-project/requant/model/modeltest"
)

func TestNemotronNamesWhatItDoesNotRun(t *testing.T) {
	checkRejections(t, "nemotron_h", map[string]Keys{
		`layer type "X"`:      {"hybrid_override_pattern": "MX"},
		"sliding_attention":   {"layers_block_type": []string{"sliding_attention"}},
		"mlp_hidden_act":      {"mlp_hidden_act": "gelu"},
		"mamba_hidden_act":    {"mamba_hidden_act": "relu"},
		"attention_bias":      {"attention_bias": true},
		"sliding_window":      {"sliding_window": 8},
		"tie_word_embeddings": {"tie_word_embeddings": true},
		"mlp_bias":            {"mlp_bias": true},
		"n_shared_experts":    {"n_shared_experts": 2},
		"ssm_state_size 512":  {"ssm_state_size": 512},
	}, map[string]Keys{
		"number of layer types":       {"hybrid_override_pattern": ""},
		"must divide mamba_num_heads": {"n_groups": 3},
		"n_groups":                    {"n_groups": 0},
		"moe_latent_size":             {"moe_latent_size": 0},
		"layer_norm_epsilon":          {"layer_norm_epsilon": -1},
	})
}

func TestNemotronKeepsItsLatentProjectionsDense(t *testing.T) {
	spec := Must(parseAs(t, "nemotron_h", Keys{"moe_latent_size": 16}))(t)
	want := []string{"gate", "fc1_latent_proj", "fc2_latent_proj"}
	if got := denseLinears(spec); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
