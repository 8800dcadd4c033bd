package target_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/modeltest/fixture"
	"github.com/requant-project/requant/pipeline/plan"
)

func planGPTOSS(t *testing.T, encoding job.Encoding) (*plan.Plan, []string, error) {
	t.Helper()
	// As with the real 2880, 64 divides this width and 128 does not.
	source := openFixture(t, fixture.Spec{Family: "gpt_oss", Keys: fixture.Keys{"hidden_size": 192}})
	if err := encoding.Normalize(); err != nil {
		t.Fatal(err)
	}
	p, err := plan.New(source, job.Location{}, encoding)
	if err != nil {
		return nil, nil, err
	}
	var stored []string
	viewed := p.View(source)
	for _, unit := range p.Units {
		for _, entry := range unit.Weights {
			weight, _ := viewed.Weight(entry.Name)
			for _, info := range p.Tensors(weight, entry) {
				stored = append(stored, strings.TrimPrefix(info.Name, "model.layers."))
			}
		}
	}
	return p, stored, nil
}

func TestGPTOSSExpertsAreRefusedWhereNoLoaderRunsThem(t *testing.T) {
	for _, test := range []struct {
		encoding job.Encoding
		cause    string
	}{
		{job.Encoding{To: job.ToFP8}, "neither transformers nor vLLM"},
		{job.Encoding{To: job.ToInt8, Skip: []string{"layers.0.mlp.experts"}}, "--skip experts"},
		{job.Encoding{To: job.ToNF4, PackExperts: true}, "--to awq --pack-experts"},
		{job.Encoding{To: job.ToAWQ, PackExperts: true, Layout: job.LayoutGEMM}, "compressed-tensors"},
		{job.Encoding{To: job.ToAWQ}, "--pack-experts for an output that only vLLM loads"},
		{job.Encoding{To: job.ToAWQ, PackExperts: true, Skip: []string{"layers.1.*.experts.2"}}, "a block at a time"},
	} {
		_, _, err := planGPTOSS(t, test.encoding)
		requireRefusal(t, err, test.cause)
	}
}

func TestGPTOSSExpertsAreFusedUnlessTheyArePacked(t *testing.T) {
	fused := []string{"1.mlp.experts.gate_up_proj", "1.mlp.experts.down_proj_bias"}
	for _, to := range []string{job.ToBF16, job.ToNF4, job.ToFP8, job.ToInt8, job.ToAWQ} {
		_, stored, err := planGPTOSS(t, job.Encoding{To: to, Skip: []string{"experts"}})
		if err != nil || !slices.Contains(stored, fused[0]) || !slices.Contains(stored, fused[1]) {
			t.Errorf("%s: got %v and the tensors %v", to, err, stored)
		}
	}
	encoding := job.Encoding{To: job.ToAWQ, PackExperts: true, Skip: []string{"layers.1.mlp.experts.down_proj"}}
	p, stored, err := planGPTOSS(t, encoding)
	if p = modeltest.Must(p, err)(t); p.Encoding.GroupSize != 64 {
		t.Errorf("the groups hold %d weights", p.Encoding.GroupSize)
	}
	packed := []string{"0.mlp.experts.3.w13_weight_packed", "0.mlp.experts.3.down_proj.weight_scale"}
	for _, want := range slices.Concat(fused, packed) {
		if !slices.Contains(stored, want) {
			t.Errorf("%s is not among %v", want, stored)
		}
	}
}
