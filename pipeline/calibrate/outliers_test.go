package calibrate

import (
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/job"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/validate/thirdparty"
)

// changedSample is the first block of the trained sample, with its tokenizer, after a change.
func changedSample(t *testing.T, change func(map[string]Weight)) *codec.Model {
	trained := OpenPath(t, sample)
	c := Checkpoint{Config: trained.Checkpoint.Config.Clone(), Weights: map[string]Weight{}}
	c.Config.Delete("quantization_config")
	Must(0, c.Config.Set("num_hidden_layers", 1))(t)
	for _, weight := range trained.Weights() {
		if !strings.Contains(weight.Name, ".layers.") || strings.Contains(weight.Name, ".layers.0.") {
			c.Weights[weight.Name] = Weight{Shape: weight.Shape, Values: codectest.Values(t, trained, weight.Name)}
		}
	}
	change(c.Weights)
	source := c.Open(t)
	const name = "tokenizer.json"
	tokenizer := Must(os.ReadFile(filepath.Join(sample, name)))(t)
	Must(0, os.WriteFile(filepath.Join(source.Checkpoint.Dir, name), tokenizer, 0o600))(t)
	return source
}

// plantOutlier makes an element, a row or a column of one of the block's weights 10 to 30,000 times larger.
func plantOutlier(weights map[string]Weight, random *rand.Rand) string {
	modules := []string{
		"input_layernorm", "post_attention_layernorm", "self_attn.q_proj", "self_attn.v_proj", "self_attn.o_proj",
		"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj",
	}
	module := modules[random.IntN(len(modules))]
	weight := weights["model.layers.0."+module+".weight"]
	width, at := weight.Shape[len(weight.Shape)-1], random.IntN(len(weight.Values))
	kind, factor := random.IntN(2*len(weight.Shape)-1), float32(math.Pow(10, 1+3.5*random.Float64()))
	for i := range weight.Values {
		if i == at || kind == 1 && i/width == at/width || kind == 2 && i%width == at%width {
			weight.Values[i] *= factor
		}
	}
	return fmt.Sprintf("%s of %s times %.0f", []string{"an element", "a row", "a column"}[kind], module, factor)
}

func TestOutputsOfSourcesWithOutliersPassAnOutsideCheck(t *testing.T) {
	_, windows, _ := trainedSample(t)
	// These seeds plant rows that dominate a column's gain, and inputs that make feedback move whole weights.
	for _, seed := range []int{0, 4, 13, 22, 55} {
		var planted []string
		random := rand.New(rand.NewPCG(uint64(seed), 0))
		source := changedSample(t, func(weights map[string]Weight) {
			for range 1 + seed%3 {
				planted = append(planted, plantOutlier(weights, random))
			}
		})
		for _, encoding := range []job.Encoding{calibratedNF4, {To: job.ToAWQ}} {
			t.Run(fmt.Sprint(encoding.To, planted), func(t *testing.T) {
				requireAccepted(t, source, newRig(t, source, encoding, windows).finish().output())
			})
		}
	}
}

func TestOutliersExcuseNoWrongWeight(t *testing.T) {
	const down = "model.layers.0.mlp.down_proj.weight"
	withOutlier := func(change func(Weight)) *codec.Model {
		return changedSample(t, func(weights map[string]Weight) {
			weights["model.layers.0.mlp.gate_proj.weight"].Values[100*256+3] = 1000
			change(weights[down])
		})
	}
	_, windows, _ := trainedSample(t)
	source := withOutlier(func(Weight) {})
	output := newRig(t, source, job.Encoding{To: job.ToNF4, Calibrated: true, Fast: true}, windows).finish().output()
	findings := Must(thirdparty.CompareWeights(t.Context(), source, output, noProgress))(t)
	if findings.Failed > 0 || !strings.Contains(strings.Join(findings.Notes, " "), "passed by their outputs") {
		t.Fatalf("got %+v with the notes %q", findings.Weights, findings.Notes)
	}
	for name, change := range map[string]func(Weight){
		"reversed": func(w Weight) { slices.Reverse(w.Values) },
		"halved":   func(w Weight) { w.Scale(0.5) },
		"negated":  func(w Weight) { Weight{Values: w.Values[:len(w.Values)/4]}.Scale(-1) },
	} {
		findings := Must(thirdparty.CompareWeights(t.Context(), withOutlier(change), output, noProgress))(t)
		if findings.Failed != 1 || !strings.Contains(findings.Faults[0], down) {
			t.Errorf("%s: got %+v", name, findings.Weights)
		}
	}
}
