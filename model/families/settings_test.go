package families_test

import (
	"cmp"
	"errors"
	"maps"
	"strings"
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/families"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/parts"
)

func parseFamily(t *testing.T, family string, keys Keys) (*parts.Spec, error) {
	all := Keys{"model_type": family, "num_key_value_heads": 4}
	maps.Copy(all, keys)
	return families.Parse(Config(t, all))
}

func TestSettingsAreNeverIgnored(t *testing.T) {
	isUnsupported := func(err error) bool { return errors.Is(err, families.ErrUnsupported) }
	for _, test := range []struct {
		family, key string
		value       any
		is          func(error) bool
		// cause is what the message names, if not the key.
		cause string
	}{
		{"gemma2", "use_bidirectional_attention", true, isUnsupported, ""},
		{"gemma2", "attn_logit_softcapping", -1, job.IsRefusal, ""},
		{"granite", "residual_multiplier", 0, job.IsRefusal, ""},
		{"granite", "partial_rotary_factor", 0.5, isUnsupported, ""},
		{"phi3", "rope_scaling", Keys{"type": "linear", "factor": 2}, isUnsupported, "linear"},
		{"phi3", "rope_scaling", Keys{"type": "su", "short_factor": []int{1}}, job.IsRefusal, "short_factor"},
		{"phi3", "partial_rotary_factor", 0.4, job.IsRefusal, ""},
		{"olmo3", "rope_theta", 1e4, isUnsupported, ""},
		{"smollm3", "no_rope_layers", []int{1}, job.IsRefusal, ""},
		{"ministral3", "rope_parameters", Keys{"llama_4_scaling_beta": 0.1}, job.IsRefusal, "original_max"},
		{"muse_glimmer_text", "layer_rope_theta", []int{5, 0}, isUnsupported, ""},
		{"muse_glimmer_text", "hidden_activation", "gelu", isUnsupported, ""},
		{"glm4_moe", "scoring_func", "softmax", isUnsupported, ""},
		{"glm4_moe_lite", "mlp_layer_types", []string{"dense", "hash"}, isUnsupported, "hash"},
		{"glm_moe_dsa", "index_topk_pattern", "F", job.IsRefusal, ""},
		{"glm_moe_dsa", "indexer_types", []string{"full", "other"}, isUnsupported, "other"},
		{"deepseek_v32", "rope_interleave", false, isUnsupported, ""},
		{"deepseek_v32", "q_lora_rank", nil, job.IsRefusal, ""},
		{"minimax_m2", "attn_type_list", []int{1, 0}, isUnsupported, ""},
		{"minimax_m2", "shared_intermediate_size", 8, isUnsupported, ""},
	} {
		if _, err := parseFamily(t, test.family, nil); err != nil {
			t.Errorf("%s: %v", test.family, err)
		}
		_, err := parseFamily(t, test.family, Keys{test.key: test.value})
		if !test.is(err) || !strings.Contains(err.Error(), cmp.Or(test.cause, test.key)) {
			t.Errorf("%s with %s %v: got %v", test.family, test.key, test.value, err)
		}
	}
}

func TestKimiK2IsDeepSeekV3(t *testing.T) {
	keys := Keys{"architectures": []string{"DeepseekV3ForCausalLM"}, "first_k_dense_replace": 1}
	kimi, deepSeek := Must(parseFamily(t, "kimi_k2", keys))(t), Must(parseFamily(t, "deepseek_v3", keys))(t)
	if differences := kimi.Diff(deepSeek); len(differences) > 0 {
		t.Error(differences)
	}
}

func TestWindowsWithSparseAttentionAreRefused(t *testing.T) {
	spec := Must(parseFamily(t, "deepseek_v32", Keys{"index_topk": 8}))(t)
	if err := spec.CheckTokens(make([]int32, 8), make([]int32, 8)); err != nil {
		t.Error(err)
	}
	if err := spec.CheckTokens(make([]int32, 9)); !job.IsRefusal(err) || !strings.Contains(err.Error(), "--seq-len") {
		t.Errorf("got %v", err)
	}
}
