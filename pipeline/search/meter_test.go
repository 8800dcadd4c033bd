package search

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/plan"
)

func isNear(got, want, tolerance float64) bool { return math.Abs(got/want-1) < tolerance }

// checkCosts holds each module's estimate against the KL of a real output in which it alone is rounded.
// The estimate draws one random vector for each token, so the tolerance falls with the root of their number.
func checkCosts(t *testing.T, r *rig, tolerance float64, wanted func(plan.Module) bool) {
	t.Helper()
	modules, costs := r.modules(), Must(r.meter().measureCosts())(t)
	for i, module := range modules {
		if !wanted(module) {
			continue
		}
		alone := r.keeping(slices.Delete(slices.Clone(modules), i, i+1)).kl()
		if !isNear(costs.ofBaseline(module), alone, tolerance) {
			t.Errorf("%s is estimated to cost %.3g, and rounding it alone costs %.3g", module.Name, costs.ofBaseline(module), alone)
		}
	}
}

func TestCostsAreThoseOfRoundingOneModuleOfATrainedModel(t *testing.T) {
	t.Parallel()
	r := newRig(t, OpenPath(t, sample), job.Encoding{To: job.ToNF4}, 0, sampleWindows(t, 48, 48))
	checkCosts(t, r, 0.15, func(module plan.Module) bool { return module.Linears[0].Layer%3 == 0 })
}

func TestCostsReachRoutedAndSharedExperts(t *testing.T) {
	t.Parallel()
	source := New(t, Mixture("deepseek_v3", Keys{"vocab_size": 200, "n_shared_experts": 1})).Open(t)
	r := newRig(t, source, job.Encoding{To: job.ToNF4, PackExperts: true}, 0, randomWindows(1, 256, 32))
	// Only the last block has experts, so no rounding there can change a choice of experts.
	checkCosts(t, r, 0.06, func(module plan.Module) bool { return strings.Contains(module.Name, "experts") })
}

func TestCostsCrossBlocksThroughSharedKeys(t *testing.T) {
	t.Parallel()
	source := New(t, Gemma4(Keys{"vocab_size": 200, "enable_moe_block": false, "rms_norm_eps": 1})).Open(t)
	r := newRig(t, source, job.Encoding{To: job.ToNF4}, 0, randomWindows(1, 96, 32))
	checkCosts(t, r, 0.15, func(module plan.Module) bool { return module.Linears[0].Layer == 0 })
}

func TestMeasuredPointsAreThoseOfRealOutputs(t *testing.T) {
	t.Parallel()
	mixture := Mixture("qwen3_moe", Keys{"moe_intermediate_size": 32, "num_experts": 3, "head_dim": 8})
	gemma4 := Gemma4(Keys{"num_hidden_layers": 2, "rms_norm_eps": 1})
	for name, c := range map[string]struct {
		source   *codec.Model
		encoding job.Encoding
		// tolerance allows for a real output's blocks being calibrated anew. Other codes do not depend on each other.
		tolerance float64
	}{
		"nf4 with biases and a skip": {small(t, Keys{"model_type": "qwen2"}),
			job.Encoding{To: job.ToNF4, Skip: []string{"layers.1.mlp.up_proj"}}, 1e-4},
		"calibrated nf4": {small(t, nil), job.Encoding{To: job.ToNF4, Calibrated: true}, 1e-4},
		"tuned nf4":      {small(t, nil), job.Encoding{To: job.ToNF4, Tune: 4}, 0.03},
		"awq with biases": {small(t, Keys{"attention_bias": true, "mlp_bias": true}),
			job.Encoding{To: job.ToAWQ}, 0.01},
		"awq gemm":             {small(t, nil), job.Encoding{To: job.ToAWQ, Layout: job.LayoutGEMM}, 0.01},
		"awq with shared keys": {small(t, gemma4), job.Encoding{To: job.ToAWQ, PackExperts: true}, 0.01},
		"awq with experts":     {small(t, mixture), job.Encoding{To: job.ToAWQ}, 0.01},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, c.source, c.encoding, 0, randomWindows(1, 40, 32))
			modules := r.modules()
			for _, dense := range [][]plan.Module{nil, {modules[0], modules[4], modules[len(modules)-2]}} {
				got, want := Must(r.meter().divergence(asDense(dense...)))(t), r.keeping(dense).kl()
				if !isNear(got, want, c.tolerance) {
					t.Errorf("with %d modules dense, the search measures %.4g and the output has %.4g", len(dense), got, want)
				}
			}
		})
	}
}

func TestVariantsCostWhatIsForetold(t *testing.T) {
	t.Parallel()
	r := newRig(t, OpenPath(t, sample), job.Encoding{To: job.ToAWQ, AWQStages: job.NoStages}, 0, sampleWindows(t, 48, 48))
	m, modules := r.meter(), r.modules()
	m.costs = Must(m.measureCosts())(t)
	for i, variant := range r.Plan.Variants() {
		var upgrades []plan.Upgrade
		for _, module := range modules {
			upgrades = append(upgrades, module.Upgrades()[i])
		}
		want := r.in(t.TempDir()).begin(Must(r.Plan.Revise(r.Source, upgrades))(t)).kl()
		if got := Must(m.divergence(upgrades))(t); !isNear(got, want, 0.25) {
			t.Errorf("all in %s, the search measures %.4g and the output has %.4g", variant.Name, got, want)
		}
	}
}

// A block with one module dense runs the baseline's other layers in the source's block, so any fold that was missed shows.
func TestFoldedScalesAreUndone(t *testing.T) {
	t.Parallel()
	for _, family := range []string{"llama", "gemma3_text", "phi3", "qwen3_5_text"} {
		t.Run(family, func(t *testing.T) { checkFoldedScalesAreUndone(t, family) })
	}
}

func checkFoldedScalesAreUndone(t *testing.T, family string) {
	source := New(t, Keys{
		"model_type": family, "intermediate_size": 64, "num_hidden_layers": 1, "num_key_value_heads": 4, "head_dim": 8,
		"vocab_size": 200, "mlp_bias": family != "phi3", "pad_token_id": 0,
		"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 16,
	})
	for name, weight := range source.Weights {
		if strings.HasSuffix(name, "layernorm.weight") || strings.HasSuffix(name, "attn.norm.weight") {
			weight.Values[3] *= 8
		} else if strings.HasSuffix(name, "up_proj.weight") || strings.HasSuffix(name, "v_proj.weight") {
			Weight{Values: weight.Values[len(weight.Values)-32:]}.Scale(8) // a fused layer has these rows last
		}
	}
	r := newRig(t, source.Open(t), job.Encoding{To: job.ToAWQ, AWQStages: job.StageScales}, 0, randomWindows(1, 16, 32))
	m := r.meter()
	for module, layer := range Must(m.roundedLinears(0))(t) {
		factors := layer.scales
		if len(factors) == 0 || slices.Max(factors) < 1.2*slices.Min(factors) {
			t.Fatalf("nothing was folded into the input of %s, so the test shows nothing", module)
		}
	}
	nothing := plan.Module{Name: "nothing", Linears: r.modules()[0].Linears[:1:1]}
	nothing.Linears[0].Module = "no such layer"
	if got, want := Must(m.divergence([]plan.Upgrade{{Module: nothing}}))(t), r.kl(); !isNear(got, want, 0.003) {
		t.Errorf("unfolded, the baseline has a KL of %.4g, and as it is stored %.4g", got, want)
	}
}

func TestDeviceMemoryDoesNotGrowWithDepth(t *testing.T) {
	t.Parallel()
	peak := func(layers int) int {
		r := newRig(t, small(t, Keys{"num_hidden_layers": layers}), job.Encoding{To: job.ToNF4}, 0, randomWindows(1, 8, 32))
		r.dev.ResetPeak()
		Must(r.choose(t.Context(), nil, noProgress))(t)
		return r.dev.PeakBytes()
	}
	if shallow, deep := peak(2), peak(8); deep > shallow {
		t.Errorf("2 blocks take %d bytes, and 8 take %d", shallow, deep)
	}
}
