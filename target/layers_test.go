package target_test

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/plan"
)

// withMatrices returns a model that has a matrix of 128 by 256 for each module.
func withMatrices(t *testing.T, config string, modules ...string) *codec.Model {
	t.Helper()
	tensors := codectest.Tensors{}
	for _, module := range modules {
		tensors[module+".weight"] = codectest.Zeros(safetensors.BF16, 128, 256)
	}
	return codectest.Open(t, tensors.Write(t, "{"+config+"}"))
}

func planTo(source *codec.Model, to string, skip ...string) (*plan.Plan, error) {
	encoding := job.Encoding{To: to, DoubleQuant: new(true), Skip: skip, MaxShardSize: 1 << 30}
	return plan.New(source, job.Location{}, encoding)
}

// The paths are those that named_modules gives in transformers, for the classes of each model type.
func TestArchitecturesThatAreNotRun(t *testing.T) {
	const dense = "encoder.layer.0.output.dense"
	for name, test := range map[string]struct{ config, packed, dense, skipped, converted string }{
		"an encoder, under any head": {
			`"model_type": "bert", "architectures": ["BertModel"]`, dense, "pooler.dense",
			"pooler.dense bert.pooler.dense classifier cls.predictions.decoder", dense + " bert." + dense,
		},
		"a layer that is kept in F32": {
			`"model_type": "t5"`, "encoder.block.0.layer.1.DenseReluDense.wi_0", "encoder.block.0.layer.1.DenseReluDense.wo",
			"lm_head encoder.block.0.layer.1.DenseReluDense.wo", "encoder.block.0.layer.1.DenseReluDense.wi_0",
		},
		"a renamed tower": {
			`"model_type": "llava"`, "language_model.model.layers.0.self_attn.q_proj",
			"vision_tower.vision_model.encoder.layers.0.self_attn.q_proj",
			"lm_head model.vision_tower.encoder.layers.0.self_attn.q_proj", "model.language_model.layers.0.self_attn.q_proj",
		},
		"a head that is named as part of a layer": {
			`"model_type": "git"`, "git." + dense, "output", "output", "git." + dense,
		},
	} {
		t.Run(name, func(t *testing.T) {
			got := modeltest.Must(planNF4(withMatrices(t, test.config, test.packed, test.dense), false))(t)
			if !slices.Equal(got.packed, []string{test.packed}) {
				t.Errorf("packed %v", got.packed)
			}
			for module := range strings.FieldsSeq(test.skipped + " " + test.converted) {
				isSkipped := slices.ContainsFunc(got.listed, func(entry string) bool {
					return loaders["transformers"](entry, module)
				})
				if isSkipped != slices.Contains(strings.Fields(test.skipped), module) {
					t.Errorf("transformers skips %s: %v, by the list %v", module, isSkipped, got.listed)
				}
			}
		})
	}
}

func TestOnlyQuantizedConv1DWeightsAreTransposed(t *testing.T) {
	source := withMatrices(t, `"model_type": "gpt2"`, "h.0.mlp.c_fc", "h.1.mlp.c_fc")
	seen := modeltest.Must(planTo(source, job.ToNF4, "h.1"))(t).View(source)
	for name, rows := range map[string]int{"h.0.mlp.c_fc.weight": 256, "h.1.mlp.c_fc.weight": 128} {
		if weight, _ := seen.Weight(name); weight.Shape[0] != rows {
			t.Errorf("%s has shape %v", name, weight.Shape)
		}
	}
}

func TestRefusalsFromTheTableSayWhatWorks(t *testing.T) {
	for _, test := range []struct{ modelType, module, to, reason, instead string }{
		{"gpt2", "h.0.mlp.c_fc", job.ToFP8, "Conv1D", job.ToNF4},
		{"t5", "encoder.block.0.layer.0.SelfAttention.q", job.ToInt8, "_init_weights", job.ToFP8},
		{"falcon", "transformer.h.0.mlp.dense_h_to_4h", job.ToNF4, "subclass", job.ToBF16},
		{"molmo2", "model.language_model.layers.0.mlp.down_proj", job.ToFP8, "split", job.ToNF4},
		{"resnet", "classifier.1", job.ToFP8, "nothing to quantize", job.ToBF16},
	} {
		source := withMatrices(t, `"model_type": "`+test.modelType+`"`, test.module)
		_, err := planTo(source, test.to)
		requireRefusal(t, err, test.reason, "--to "+test.instead)
		modeltest.Must(planTo(source, test.instead))(t)
	}
}

func TestAnEncoderIsExpandedBeforeGenerateCallsIt(t *testing.T) {
	source := withMatrices(t, `"model_type": "whisper"`, "model.encoder.layers.0.fc1")
	var config struct {
		Quantization struct{ Dequantize bool } `json:"quantization_config"`
	}
	err := json.Unmarshal([]byte(modeltest.Must(planTo(source, job.ToInt8))(t).Config), &config)
	if err != nil || !config.Quantization.Dequantize {
		t.Errorf("dequantize is not set: %v", err)
	}
}

func TestNF4LeavesTheExpertsOfOtherArchitecturesDense(t *testing.T) {
	const attention, expert = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.experts.0.up_proj"
	source := withMatrices(t, `"model_type": "olmoe"`, attention, expert)
	if got := modeltest.Must(planNF4(source, false))(t); !slices.Equal(got.packed, []string{attention}) {
		t.Errorf("packed %v", got.packed)
	}
	if got := modeltest.Must(planNF4(source, true))(t); len(got.packed) != 2 {
		t.Errorf("with --pack-experts, packed %v", got.packed)
	}
}
