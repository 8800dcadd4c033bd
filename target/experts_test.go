package target_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/modeltest/fixture"
	"github.com/requant-project/requant/pipeline/plan"
)

func TestAWQExpertsHaveNoZeroPoints(t *testing.T) {
	for _, test := range []struct {
		family    string
		skip      []string
		symmetric bool
	}{{"qwen3", nil, false}, {"qwen3_moe", []string{"experts"}, false}, {"qwen3_moe", nil, true}, {"deepseek_v3", nil,
		true}} {
		source := openFixture(t, fixture.Spec{Family: test.family})
		got := modeltest.Must(plan.New(source, job.Location{},
			job.Encoding{To: job.ToAWQ, Skip: test.skip, PackExperts: test.skip != nil, MaxShardSize: 1 << 30}))(t)
		var stored []safetensors.Info
		for _, unit := range got.Units {
			for _, entry := range unit.Weights {
				weight, _ := source.Weight(entry.Name)
				stored = append(stored, got.Tensors(weight, entry)...)
			}
		}
		hasZeros := slices.ContainsFunc(stored, func(info safetensors.Info) bool {
			return strings.HasSuffix(info.Name, "zero_point")
		})
		if hasZeros == test.symmetric || strings.Contains(got.Config, `"symmetric": true`) != test.symmetric {
			t.Errorf("%+v: zero points are stored: %v, under the config %s", test, hasZeros, got.Config)
		}
	}
}

func TestGEMMExpertsHaveToBeAskedFor(t *testing.T) {
	source := openFixture(t, fixture.Spec{Family: "mixtral"})
	encoding := job.Encoding{To: job.ToAWQ, Layout: job.LayoutGEMM, MaxShardSize: 1 << 30}
	_, err := plan.New(source, job.Location{}, encoding)
	requireRefusal(t, err, "--layout compressed-tensors", "--pack-experts")
	encoding.PackExperts = true
	modeltest.Must(plan.New(source, job.Location{}, encoding))(t)
}

func TestDenseExpertsHaveToBeAskedForInCompressedTensors(t *testing.T) {
	source := openFixture(t, fixture.Spec{Family: "qwen3_moe"})
	for _, skip := range []string{"experts", "model.layers.1.mlp.experts"} {
		encoding := job.Encoding{To: job.ToAWQ, Skip: []string{skip}, MaxShardSize: 1 << 30}
		_, err := plan.New(source, job.Location{}, encoding)
		requireRefusal(t, err, "random weights", "--pack-experts")
	}
	modeltest.Must(plan.New(source, job.Location{},
		job.Encoding{To: job.ToAWQ, Layout: job.LayoutGEMM, Skip: []string{"experts"}, MaxShardSize: 1 << 30}))(t)
	_, err := planRepacking(t, gptqMixture(t, true), job.Encoding{Skip: []string{"model.layers.1.block_sparse_moe"}})
	requireRefusal(t, err, "random weights")
}

func TestExpertsThatTransformersCannotStackStayFusedOrNeedAFlag(t *testing.T) {
	const experts = "model.language_model.layers.0.mlp.experts."
	c := modeltest.New(t, modeltest.Keys{"model_type": "qwen3_vl_moe", "text_config": modeltest.Keys{
		"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2,
		"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16,
	}})
	weights := map[string]modeltest.Weight{
		experts + "gate_up_proj": modeltest.Hashed("gate_up", 2, 32, 32),
		experts + "down_proj":    modeltest.Hashed("down", 2, 16, 32),
	}
	for name, weight := range c.Weights {
		if !strings.Contains(name, ".experts.") {
			weights[strings.Replace(name, "model.", "model.language_model.", 1)] = weight
		}
	}
	source := modeltest.Checkpoint{Config: c.Config, Weights: weights}.Open(t)
	for want, options := range map[string]job.Encoding{
		"":                   {To: job.ToInt8},
		"down_proj":          {To: job.ToInt8, Skip: []string{"experts"}},
		"1.down_proj.weight": {To: job.ToInt8, PackExperts: true},
	} {
		p, err := plan.New(source, job.Location{}, options)
		if want == "" {
			if !job.IsRefusal(err) || !strings.Contains(err.Error(), "--pack-experts") {
				t.Errorf("got %v, want a refusal", err)
			}
			continue
		}
		if _, found := modeltest.Must(p, err)(t).View(source).Weight(experts + want); !found {
			t.Errorf("%+v gives no %s", options, want)
		}
		if isListed := strings.Contains(p.Config, `mlp.experts"`); isListed == options.PackExperts {
			t.Errorf("%+v: the experts are in the skip list: %v", options, isListed)
		}
	}
}
