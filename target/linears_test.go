package target_test

import (
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/dlclark/regexp2"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/modeltest/fixture"
	"github.com/requant-project/requant/pipeline/plan"
)

func openFixture(t testing.TB, spec fixture.Spec) *codec.Model {
	t.Helper()
	folder := t.TempDir()
	if err := spec.Write(folder); err != nil {
		t.Fatal(err)
	}
	return modeltest.OpenPath(t, folder)
}

// nf4Plan is a plan with the modules of its matrices sorted by their fate.
type nf4Plan struct {
	*plan.Plan
	packed, dense, listed []string
}

func planNF4(source *codec.Model, packExperts bool, skip ...string) (result nf4Plan, err error) {
	encoding := job.Encoding{To: job.ToNF4, DoubleQuant: new(true), PackExperts: packExperts, Skip: skip,
		MaxShardSize: 1 << 30}
	if result.Plan, err = plan.New(source, job.Location{Name: "source"}, encoding); err != nil {
		return result, err
	}
	source = model.PerExpert(source)
	for _, unit := range result.Units {
		for _, entry := range unit.Weights {
			module := strings.TrimSuffix(entry.Name, ".weight")
			if weight, _ := source.Weight(entry.Name); entry.To == format.NameNF4 {
				result.packed = append(result.packed, module)
			} else if len(weight.Shape) == 2 && module != "model.embed_tokens" {
				result.dense = append(result.dense, module)
			}
		}
	}
	var config struct {
		Quantization struct {
			Skipped []string `json:"llm_int8_skip_modules"`
		} `json:"quantization_config"`
	}
	err = json.Unmarshal([]byte(result.Config), &config)
	result.listed = config.Quantization.Skipped
	return result, err
}

// inVLLM renames a module as vLLM's models do.
func inVLLM(module string) string {
	return strings.NewReplacer(
		".q_proj", ".qkv_proj", ".k_proj", ".qkv_proj", ".v_proj", ".qkv_proj", ".gate_proj", ".gate_up_proj", ".up_proj",
		".gate_up_proj",
		".q_a_proj", ".fused_qkv_a_proj", ".kv_a_proj_with_mqa", ".fused_qkv_a_proj",
	).Replace(regexp.MustCompile(`\.experts\.\d+\..*`).ReplaceAllString(module, ".experts"))
}

// loaders say whether an entry of a skip list covers a module.
var loaders = map[string]func(entry, module string) bool{
	"transformers": func(entry, module string) bool {
		matches, _ := regexp2.MustCompile("^"+entry, regexp2.None).MatchString(module) // it fails only with a timeout
		return matches || strings.HasSuffix(module, entry)
	},
	"vLLM, by whole names": func(entry, module string) bool { return strings.HasPrefix(inVLLM(module)+".", entry+".") },
	"vLLM, by substrings":  func(entry, module string) bool { return strings.Contains(inVLLM(module), entry) },
}

func TestEveryLoaderSkipsJustWhatStaysDense(t *testing.T) {
	twelve := modeltest.Keys{"num_hidden_layers": 12}
	deepSeek := modeltest.Mixture("deepseek_v3",
		modeltest.Keys{"n_routed_experts": 2, "n_group": 1, "num_experts_per_tok": 1})
	for _, test := range []struct {
		name string
		keys modeltest.Keys
		skip []string
		// dense are the modules under model.layers that must stay so.
		dense string
	}{
		{"only the head", nil, nil, ""},
		{"a tied head", modeltest.Keys{"tie_word_embeddings": true}, nil, ""},
		{"k_proj", nil, []string{"1.self_attn.k_proj"}, "1.self_attn.k_proj 1.self_attn.q_proj 1.self_attn.v_proj"},
		{"layer 1 and not 10", twelve, []string{"model.layers.1.mlp"}, "1.mlp.down_proj 1.mlp.gate_proj 1.mlp.up_proj"},
		{"up_proj", nil, []string{"0.mlp.up_proj"}, "0.mlp.gate_proj 0.mlp.up_proj"},
		{"mixtral's routers", modeltest.Mixture("mixtral", nil), nil, "0.block_sparse_moe.gate 1.block_sparse_moe.gate"},
		{"mlp.gate and not gate_proj", deepSeek, []string{"mlp.gate"}, "1.mlp.gate"},
		{"latent attention", deepSeek, []string{"0.self_attn.q_a_proj"},
			"0.self_attn.kv_a_proj_with_mqa 0.self_attn.q_a_proj 1.mlp.gate"},
		{"a shared expert", deepSeek, []string{"shared_experts.up_proj"},
			"1.mlp.gate 1.mlp.shared_experts.gate_proj 1.mlp.shared_experts.up_proj"},
		{"one routed expert", deepSeek, []string{"experts.1.down_proj"},
			"1.mlp.experts.0.down_proj 1.mlp.experts.0.gate_proj 1.mlp.experts.0.up_proj " +
				"1.mlp.experts.1.down_proj 1.mlp.experts.1.gate_proj 1.mlp.experts.1.up_proj 1.mlp.gate"},
	} {
		t.Run(test.name, func(t *testing.T) {
			got := modeltest.Must(planNF4(modeltest.New(t, test.keys).Open(t), true, test.skip...))(t)
			inLayers := slices.DeleteFunc(slices.Sorted(slices.Values(got.dense)), func(module string) bool {
				return module == "lm_head"
			})
			if dense := strings.ReplaceAll(strings.Join(inLayers, " "), "model.layers.", ""); dense != test.dense {
				t.Errorf("dense: %s, want %s", dense, test.dense)
			}
			got.requireLoadersAgree(t)
		})
	}
}

func (p nf4Plan) requireLoadersAgree(t *testing.T) {
	t.Helper()
	for loader, covers := range loaders {
		for _, module := range slices.Concat(p.packed, p.dense, []string{"lm_head"}) {
			skipped := slices.ContainsFunc(p.listed, func(entry string) bool { return covers(entry, module) })
			if skipped == slices.Contains(p.packed, module) {
				t.Errorf("%s skips %s: %v, by the list %v", loader, module, skipped, p.listed)
			}
		}
	}
}

func requireRefusal(t *testing.T, err error, causes ...string) {
	t.Helper()
	for _, cause := range causes {
		if !job.IsRefusal(err) || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want a refusal that names %s", err, cause)
		}
	}
}

func TestNF4OfExpertsHasToBeAskedFor(t *testing.T) {
	for _, family := range []string{"mixtral", "qwen3_moe", "deepseek_v3"} {
		c := modeltest.New(t, modeltest.Mixture(family, nil))
		for _, source := range []*codec.Model{c.Open(t), c.Fused(t).Open(t)} {
			_, err := planNF4(source, false)
			requireRefusal(t, err, "AWQ", "--pack-experts")
			if got := modeltest.Must(planNF4(source, true))(t); !strings.Contains(strings.Join(got.Overview.Notes, " "), "vLLM") {
				t.Errorf("%s: the notes %q do not say what loads it", family, got.Overview.Notes)
			}
		}
	}
}

func TestBitsPerWeightAreTrue(t *testing.T) {
	c := modeltest.New(t, modeltest.Mixture("mixtral", modeltest.Keys{"hidden_size": 128, "intermediate_size": 512}))
	apart := modeltest.Must(planNF4(c.Open(t), true))(t)
	fused := modeltest.Must(planNF4(c.Fused(t).Open(t), true))(t)
	if bits := fused.Overview.BitsPerWeight; !(bits > 4 && bits < 4.6) || bits != apart.Overview.BitsPerWeight ||
		len(fused.packed) != len(apart.packed) {
		t.Errorf("fused experts take %v bits a weight, and those stored apart %v", bits, apart.Overview.BitsPerWeight)
	}
	skipped := modeltest.Must(planNF4(c.Fused(t).Open(t), false, "experts"))(t).Overview
	if !(skipped.BitsPerWeight > 30) ||
		!strings.Contains(strings.Join(skipped.Notes, " "), "94% of the weights in the blocks stay dense") {
		t.Errorf("skipping the F32 experts: %v bits a weight, and notes %q", skipped.BitsPerWeight, skipped.Notes)
	}
}

func TestPredictionLayersAreKept(t *testing.T) {
	source := openFixture(t, fixture.Spec{Family: "deepseek_v3", FP8: true,
		Keys: fixture.Keys{"num_nextn_predict_layers": 1, "n_routed_experts": 4}})
	got := modeltest.Must(planNF4(source, true))(t)
	if planned := got.Overview.Converted + got.Overview.Copied; planned != len(source.Weights()) {
		t.Errorf("%d of %d weights are planned", planned, len(source.Weights()))
	}
	for _, module := range []string{"model.layers.2.eh_proj", "model.layers.2.mlp.experts.3.up_proj",
		"model.layers.2.self_attn.q_a_proj"} {
		if !slices.Contains(got.dense, module) {
			t.Errorf("%s is not among the dense modules", module)
		}
	}
	got.requireLoadersAgree(t)
}

func TestUnknownArchitectures(t *testing.T) {
	stranger := func(extra ...string) *codec.Model {
		c := modeltest.New(t, nil)
		c.Config = modeltest.Config(t, modeltest.Keys{"model_type": "remote"})
		for _, module := range extra {
			c.Weights[module+".weight"] = modeltest.Hashed(module, 4, 32)
		}
		return c.Open(t)
	}
	got := modeltest.Must(planNF4(stranger(), false, "v_proj"))(t)
	if len(got.packed) != 8 || !strings.Contains(got.Overview.Notes[0], `"remote"`) {
		t.Errorf("packed %v, with notes %q", got.packed, got.Overview.Notes)
	}
	got.requireLoadersAgree(t)

	_, err := planNF4(stranger("model.layers.0.mlp.mixer", "model.layers.1.mlp.mixer"), false)
	requireRefusal(t, err, "--skip 'model.layers.*.mlp.mixer'")
	modeltest.Must(planNF4(stranger("model.layers.0.mlp.mixer"), false, "model.layers.*.mlp.mixer"))(t).requireLoadersAgree(t)

	// An entry for mlp.gate would cover mlp.gate_proj beside it.
	_, err = planNF4(stranger("model.layers.0.mlp.gate"), false, "mlp.gate")
	requireRefusal(t, err, "--skip model.layers.0.mlp.gate_proj")

	foreign := modeltest.New(t, nil)
	foreign.Config = modeltest.Config(t, modeltest.Keys{"model_type": "gpt2"})
	maps.DeleteFunc(foreign.Weights, func(name string, _ modeltest.Weight) bool { return strings.Contains(name, "_proj") })
	_, err = planNF4(foreign.Open(t), false)
	requireRefusal(t, err, "gpt2", "--to bf16")
}

func TestNothingLeftToQuantizeIsRefused(t *testing.T) {
	source := modeltest.New(t, nil).Open(t)
	_, err := planNF4(source, false, "model.layers")
	requireRefusal(t, err, "no linear layer")
	_, err = planNF4(modeltest.Convert(t, source, format.NF4{}), false)
	requireRefusal(t, err, "NF4 already")
}

func BenchmarkPlanDeepSeekV3(b *testing.B) {
	source := openFixture(b, fixture.DeepSeekV3())
	encoding := job.Encoding{To: job.ToNF4, DoubleQuant: new(true), PackExperts: true, MaxShardSize: 1 << 30}
	for b.Loop() {
		modeltest.Must(plan.New(source, job.Location{}, encoding))(b)
	}
	b.ReportMetric(float64(len(source.Checkpoint.Tensors())), "tensors")
}
