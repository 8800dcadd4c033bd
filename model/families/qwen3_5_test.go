package families_test

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
)

func parseAs(t *testing.T, family string, keys Keys) (*model.Spec, error) {
	all := Keys{"model_type": family}
	maps.Copy(all, keys)
	return model.ParseConfig(Config(t, all))
}

// checkRejections requires that each config gives an error that holds its phrase.
func checkRejections(t *testing.T, family string, unsupported, senseless map[string]Keys) {
	t.Helper()
	for phrase, keys := range unsupported {
		_, err := parseAs(t, family, keys)
		if !errors.Is(err, model.ErrUnsupported) || !strings.Contains(err.Error(), phrase) {
			t.Errorf("%s with %s: got %v", family, phrase, err)
		}
	}
	for phrase, keys := range senseless {
		if _, err := parseAs(t, family, keys); !job.IsRefusal(err) || !strings.Contains(err.Error(), phrase) {
			t.Errorf("%s with %s: got %v", family, phrase, err)
		}
	}
}

// denseLinears lists the last name of each linear layer that is never quantized.
func denseLinears(spec *model.Spec) (names []string) {
	for _, linear := range spec.AllLinears() {
		if linear.Role.StaysDense() {
			names = append(names, linear.Module[strings.LastIndex(linear.Module, ".")+1:])
		}
	}
	return names
}

func TestQwen35NamesWhatItDoesNotRun(t *testing.T) {
	unsupported := map[string]Keys{
		"attn_output_gate":        {"attn_output_gate": false},
		"output_gate_type":        {"output_gate_type": "sigmoid"},
		"hidden_act":              {"hidden_act": "gelu"},
		"sliding_attention":       {"layer_types": []string{"linear_attention", "sliding_attention"}},
		"linear_key_head_dim 512": {"linear_key_head_dim": 512},
	}
	senseless := map[string]Keys{
		"must divide linear_num_value_heads": {"linear_num_key_heads": 3},
		"linear_num_key_heads":               {"linear_num_key_heads": 0},
		"linear_conv_kernel_dim":             {"linear_conv_kernel_dim": -1},
		"full_attention_interval":            {"full_attention_interval": 0},
		"layer_types has 1 entries":          {"layer_types": []string{"linear_attention"}},
		"partial_rotary_factor":              {"partial_rotary_factor": 2},
	}
	for _, family := range []string{"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"} {
		checkRejections(t, family, unsupported, senseless)
	}
	checkRejections(t, "qwen3_5_moe_text", map[string]Keys{"norm_topk_prob": {"norm_topk_prob": false}}, nil)
}

func TestQwen35KeepsItsGatesDense(t *testing.T) {
	for family, want := range map[string][]string{
		"qwen3_5_text":     {"in_proj_b", "in_proj_a"},
		"qwen3_5_moe_text": {"in_proj_b", "in_proj_a", "gate", "shared_expert_gate"},
		"qwen3_next":       {"in_proj_ba", "gate", "shared_expert_gate"},
	} {
		if got := denseLinears(Must(parseAs(t, family, Keys{"num_hidden_layers": 1}))(t)); !slices.Equal(got, want) {
			t.Errorf("%s keeps %v dense, want %v", family, got, want)
		}
	}
}
