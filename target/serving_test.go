package target_test

import (
	"strings"
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/modeltest/fixture"
	"github.com/requant-project/requant/pipeline/plan"
)

func TestNotesSayHowVLLMServes(t *testing.T) {
	awq, fp8 := job.Encoding{To: job.ToAWQ, GroupSize: 32}, job.Encoding{To: job.ToFP8, Scales: job.ScalesBlock}
	wide := func(family string, keys fixture.Keys) fixture.Spec {
		keys["head_dim"], keys["num_hidden_layers"] = 128, 1
		return fixture.Spec{Family: family, Keys: keys}
	}
	sixHeads := func(vocabulary int) fixture.Spec {
		return wide("llama", fixture.Keys{
			"vocab_size": vocabulary, "hidden_size": 384, "intermediate_size": 768, "num_attention_heads": 6,
			"num_key_value_heads": 6,
		})
	}
	for _, test := range []struct {
		spec     fixture.Spec
		encoding job.Encoding
		note     string
	}{
		{wide("llama", fixture.Keys{"intermediate_size": 384}), awq, "sizes: 1, 2, 4."},
		{wide("mixtral", fixture.Keys{"intermediate_size": 128}), awq, "sizes: 1, 2, 4."},
		{wide("llama", fixture.Keys{"intermediate_size": 512}), fp8, "sizes: 1, 2, 4."},
		{wide("llama", fixture.Keys{"intermediate_size": 384}), fp8, "sizes: 1."},
		{sixHeads(256), fp8, "sizes: 1, 2."},
		{sixHeads(330), fp8, "sizes: 1, 2, 3, 6."},
		{fixture.Spec{Family: "deepseek_v3",
			Keys: fixture.Keys{"qk_rope_head_dim": 32, "v_head_dim": 96, "qk_nope_head_dim": 96}}, fp8, "sizes: 1."},
		{fixture.Spec{Family: "qwen3_moe"}, job.Encoding{To: job.ToNF4, Skip: []string{"experts"}}, "vLLM cannot load"},
	} {
		if err := test.encoding.Normalize(); err != nil {
			t.Fatal(err)
		}
		got := modeltest.Must(plan.New(openFixture(t, test.spec), job.Location{}, test.encoding))(t)
		if notes := strings.Join(got.Overview.Notes, " "); !strings.Contains(notes, test.note) {
			t.Errorf("%+v to %s: the notes %q do not say %q", test.spec, test.encoding.To, notes, test.note)
		}
	}
}

func TestNF4WithSomeDenseExpertsIsRefused(t *testing.T) {
	source := modeltest.New(t, modeltest.Mixture("mixtral", nil)).Open(t)
	for _, packExperts := range []bool{false, true} {
		_, err := planNF4(source, packExperts, "layers.1.*.experts")
		requireRefusal(t, err, "only some blocks", "--skip experts")
	}
}
