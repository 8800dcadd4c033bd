//go:build cuda

package calibrate

import (
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/cuda"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

func TestBlocksOnACard(t *testing.T) {
	source := New(t, Keys{"intermediate_size": tensor.PanelRows + 32, "vocab_size": 200}).Open(t)
	windows := randomWindows(t, source, 1, 16, 32)
	onCard := func() *rig {
		r := newRig(t, source, job.Encoding{}, windows)
		r.open = func(int) tensor.Backend { return Must(cuda.Open(0))(t) }
		return r.finish()
	}
	first := onCard()
	if second := onCard(); !slices.Equal(first.checksums(), second.checksums()) {
		t.Errorf("two runs wrote %v and %v", first.checksums(), second.checksums())
	}
	got, want := first.report().Calibration, newRig(t, source, job.Encoding{}, windows).finish().report().Calibration
	for layer := range want.Layers {
		for i, onCPU := range want.Layers[layer].Linears {
			if linear := got.Layers[layer].Linears[i]; !(math.Abs(linear.Error/onCPU.Error-1) < 0.15) {
				t.Errorf("layer %d: the card gives %+v, and the CPU %+v", layer, linear, onCPU)
			}
		}
	}
}

func TestAMixtureResumesAfterAFaultOnACardOfThree(t *testing.T) {
	if name, _, _ := cuda.Describe(0); !strings.Contains(name, "stand-in") {
		t.Skip("only the stand-in driver can be made to fail")
	}
	t.Setenv("STANDIN_CARDS", "3")
	source := New(t, Mixture("qwen3_moe", Keys{"num_experts": 4, "moe_intermediate_size": 32, "vocab_size": 200})).Open(t)
	windows := randomWindows(t, source, 1, batchWindows(8)+16, 8)
	var contexts []*cuda.Context
	onCards := func(r *rig) *rig {
		for _, context := range contexts {
			_ = context.Close() // that of a failed card reports its fault again
		}
		contexts = nil
		for ordinal := range 3 {
			contexts = append(contexts, Must(cuda.NewContext(ordinal))(t))
		}
		r.devices, r.open = len(contexts), func(rank int) tensor.Backend { return contexts[rank].Backend() }
		return r
	}
	t.Cleanup(func() {
		for _, context := range contexts {
			context.Close()
		}
	})
	newJob := func() *rig { return newRig(t, source, job.Encoding{Fast: true}, windows) }
	healthy, text := onCards(newJob()).finish(), randomWindows(t, source, 2, 32, 8)
	if got, want := healthy.kl(text), newJob().finish().kl(text); !(math.Abs(got/want-1) < 0.2) {
		t.Errorf("the KL is %g, and from the CPU %g", got, want)
	}

	r := onCards(newJob())
	r.advance()
	t.Setenv("STANDIN_FAIL", "1:100")
	if _, err := r.attempt(1); err == nil || !strings.Contains(err.Error(), "cuda:1") {
		t.Fatalf("card 1 failed, and the error is %v", err)
	}
	t.Setenv("STANDIN_FAIL", "")
	if onCards(r).finish(); !slices.Equal(r.checksums(), healthy.checksums()) {
		t.Errorf("the resumed job wrote %v, and one without faults %v", r.checksums(), healthy.checksums())
	}
}

func TestTuningOnACard(t *testing.T) {
	t.Run("llama", func(t *testing.T) { checkTuningOnACard(t, wideLlama(t, 1)) })
	for family, keys := range map[string]Keys{
		"qwen3_5_text": {
			"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 32,
		},
		"nemotron_h": {
			"hybrid_override_pattern": "M", "mamba_num_heads": 2, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 1,
		},
	} {
		maps.Copy(keys, Keys{"model_type": family, "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64})
		t.Run(family, func(t *testing.T) { checkTuningOnACard(t, New(t, keys)) })
	}
}

func checkTuningOnACard(t *testing.T, c Checkpoint) {
	source, encoding := c.Open(t), job.Encoding{To: job.ToNF4, Tune: 3}
	windows := randomWindows(t, source, 1, 16, 16)
	onCard := newRig(t, source, encoding, windows)
	onCard.open = func(int) tensor.Backend { return Must(cuda.Open(0))(t) }
	got := onCard.finish().report().Calibration.Layers[0].Tuning
	want := newRig(t, source, encoding, windows).finish().report().Calibration.Layers[0].Tuning
	// The last bits of the Hessians change some codes, and on so few tokens that moves the loss this far.
	const tolerance = 0.25
	for i, onCPU := range want.Points {
		if point := got.Points[i]; !(math.Abs(point.HeldOut/onCPU.HeldOut-1) < tolerance &&
			math.Abs(point.Training-onCPU.Training) <= tolerance*onCPU.Training) {
			t.Errorf("the card gives %+v, and the CPU %+v", point, onCPU)
		}
	}
}

// Its sinks, clamps and transposed experts take paths through the kernels that a Llama does not.
func TestGPTOSSOnACard(t *testing.T) {
	source := New(t, Keys{
		"model_type": "gpt_oss", "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1,
		"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 5, "swiglu_limit": 1,
	}).Open(t)
	windows := randomWindows(t, source, 1, 16, 16)
	weights := map[string]Weight{}
	for _, weight := range model.StackedExperts(source).Weights() {
		weights[weight.Name] = Weight{Shape: weight.Shape, Values: make([]float32, weight.Elements())}
		Must(weight.Decoder())(t).Decode(quant.Fast, weights[weight.Name].Values, 0)
	}
	fused := Checkpoint{Config: source.Checkpoint.Config, Weights: weights}.Open(t)
	encoding := job.Encoding{PackExperts: true, Tune: 2}
	onCard := newRig(t, fused, encoding, windows)
	onCard.open = func(int) tensor.Backend { return Must(cuda.Open(0))(t) }
	got, want := onCard.finish().kl(windows), newRig(t, fused, encoding, windows).finish().kl(windows)
	if !(math.Abs(got/want-1) < 0.25) {
		t.Errorf("the KL is %g from the card, and %g from the CPU", got, want)
	}
}
