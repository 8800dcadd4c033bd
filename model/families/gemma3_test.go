package families_test

import (
	"errors"
	"maps"
	"strings"
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/families"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/parts"
)

func parseGemma3(t *testing.T, keys Keys) (*parts.Spec, error) {
	all := Keys{"model_type": "gemma3_text", "head_dim": 8, "sliding_window_pattern": 2}
	maps.Copy(all, keys)
	return families.Parse(Config(t, all))
}

func TestGemma3SettingsAreNeverIgnored(t *testing.T) {
	isUnsupported := func(err error) bool { return errors.Is(err, families.ErrUnsupported) }
	for _, test := range []struct {
		key   string
		value any
		is    func(error) bool
	}{
		{"hidden_activation", "gelu", isUnsupported},
		{"use_bidirectional_attention", true, isUnsupported},
		{"final_logit_softcapping", 30, isUnsupported},
		{"attn_logit_softcapping", 50, isUnsupported},
		{"sliding_window", nil, isUnsupported},
		{"rope_parameters", Keys{"rope_theta": 5}, isUnsupported},
		{"rope_scaling", Keys{"type": "linear", "factor": 8}, isUnsupported},
		{"original_max_position_embeddings", 16, isUnsupported},
		{"query_pre_attn_scalar", 0, job.IsRefusal},
		{"sliding_window_pattern", 0, job.IsRefusal},
	} {
		_, err := parseGemma3(t, Keys{test.key: test.value})
		if !test.is(err) || !strings.Contains(err.Error(), test.key) {
			t.Errorf("%s %v: got %v", test.key, test.value, err)
		}
	}
}

func TestGemma3ConfigsDifferBySettingsAndNotBySpelling(t *testing.T) {
	linear := Keys{"rope_type": "linear", "factor": 8}
	base := Must(parseGemma3(t, Keys{"rope_scaling": linear}))(t)
	resaved := Must(parseGemma3(t, Keys{
		"sliding_window_pattern": nil,
		"layer_types":            []string{"sliding_attention", "full_attention"},
		"rope_parameters":        Keys{"full_attention": linear, "sliding_attention": Keys{"rope_theta": 1e4}},
	}))(t)
	if differences := base.Diff(resaved); differences != nil {
		t.Errorf("another spelling differs in %q", differences)
	}
	for key, want := range map[string]string{
		"rope_theta":            "rope_theta: 1e+06 vs 4 in layer 1",
		"rope_local_base_freq":  "rope_theta: 10000 vs 4",
		"sliding_window":        "sliding_window: 4096 vs 4",
		"query_pre_attn_scalar": "the scale of the attention scores: 0.0625 vs 0.5",
	} {
		changed := Must(parseGemma3(t, Keys{"rope_scaling": linear, key: 4}))(t)
		if got := strings.Join(base.Diff(changed), "; "); got != want {
			t.Errorf("%s: got %q, want %q", key, got, want)
		}
	}
}
