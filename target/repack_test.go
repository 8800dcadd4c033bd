package target_test

import (
	"maps"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/pipeline/plan"
)

// gptqMixture has 4-bit experts and nothing else quantized.
func gptqMixture(t *testing.T, symmetric bool) *codec.Model {
	dense := modeltest.New(t, modeltest.Mixture("mixtral", modeltest.Keys{"intermediate_size": 32})).Open(t)
	tensors := codectest.Tensors{}
	for _, weight := range dense.Weights() {
		if part := weight.Parts[0]; !strings.Contains(weight.Name, ".experts.") {
			tensors[weight.Name] = codectest.Tensor{DType: part.DType, Shape: part.Shape, Data: part.Data()}
			continue
		}
		codes := codectest.RoundToInt4(codectest.Values(t, dense, weight.Name), weight.Shape[0], 32)
		maps.Copy(tensors, codectest.GPTQ.Store(codes, strings.TrimSuffix(weight.Name, ".weight")))
	}
	config := dense.Checkpoint.Config.Clone()
	if err := config.Set("quantization_config",
		map[string]any{"quant_method": "gptq", "group_size": 32, "sym": symmetric}); err != nil {
		t.Fatal(err)
	}
	return codectest.Open(t, tensors.Write(t, string(config.Bytes())))
}

func planRepacking(t *testing.T, source *codec.Model, encoding job.Encoding) (*plan.Plan, error) {
	encoding.To = job.ToAWQ
	if err := encoding.Normalize(); err != nil {
		t.Fatal(err)
	}
	return plan.New(source, job.Location{}, encoding)
}

func TestRepackedExpertsAreHeldBackOnlyWithZeroPoints(t *testing.T) {
	symmetric, asymmetric := gptqMixture(t, true), gptqMixture(t, false)
	if got := modeltest.Must(planRepacking(t, symmetric, job.Encoding{}))(t); !strings.Contains(got.Config,
		`"symmetric": true`) {
		t.Errorf("the config is %s", got.Config)
	}
	_, err := planRepacking(t, symmetric, job.Encoding{Layout: job.LayoutGEMM})
	requireRefusal(t, err, "--layout compressed-tensors", "--pack-experts")
	_, err = planRepacking(t, asymmetric, job.Encoding{})
	requireRefusal(t, err, "the original model", "--pack-experts")
	got := modeltest.Must(planRepacking(t, asymmetric, job.Encoding{PackExperts: true}))(t)
	if notes := strings.Join(got.Overview.Notes, " "); strings.Count(notes, "packed for vLLM") != 1 {
		t.Errorf("the notes are %q", notes)
	}
}

func TestRepackingRefusesOptionsOfCalibration(t *testing.T) {
	source := gptqMixture(t, true)
	for flag, encoding := range map[string]job.Encoding{
		"--tune": {Tune: 10}, "--calibration,": {Calibration: "text"}, "--calibration-samples": {CalibrationSamples: 8},
		"--awq-stages": {AWQStages: job.StageRange},
	} {
		_, err := planRepacking(t, source, encoding)
		requireRefusal(t, err, "4-bit integers already", flag)
	}
	plain := modeltest.Must(planRepacking(t, source, job.Encoding{AWQStages: job.NoStages}))(t)
	if byDefault := modeltest.Must(planRepacking(t, source, job.Encoding{}))(t); byDefault.Key() != plain.Key() {
		t.Errorf("the plan keeps options that it does not use: %+v", byDefault.Encoding)
	}
}
