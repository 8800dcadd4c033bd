package model_test

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/storage"
)

func withoutPrefix(c modeltest.Checkpoint) modeltest.Checkpoint {
	bare := modeltest.Checkpoint{Config: c.Config, Weights: map[string]modeltest.Weight{}}
	for name, weight := range c.Weights {
		bare.Weights[strings.TrimPrefix(name, codec.BasePrefix)] = weight
	}
	return bare
}

func TestEitherNamingGivesTheSameLogits(t *testing.T) {
	for _, tied := range []bool{false, true} {
		full, dev := modeltest.New(t, modeltest.Keys{"tie_word_embeddings": tied}), modeltest.Device(t)
		prefixed, bare := full.Open(t), withoutPrefix(full).Open(t)
		var logits [][]float32
		for _, m := range []*codec.Model{prefixed, bare, view.NamedLike(prefixed, bare), view.NamedLike(bare, prefixed)} {
			stored := modeltest.Must(model.Open(dev, m))(t)
			modeltest.Must(0, stored.WithHead(func(head *model.Head) error {
				hidden := modeltest.Must(stored.Run(t.Context(), modeltest.Tokens(1, 8, 40)))(t)
				logits = append(logits, head.Forward(hidden).Float32s())
				return nil
			}))(t)
			codectest.SameBits(t, logits[len(logits)-1], logits[0])
		}
	}
}

func TestOnlyABaseModelMayLackItsHead(t *testing.T) {
	for _, c := range []struct {
		class    string
		isBare   bool
		expected func(error) bool
	}{
		{"LlamaModel", true, nil},
		{"LlamaModel", false, nil},
		{"LlamaForCausalLM", true, nil},
		{"LlamaForCausalLM", false, job.IsRefusal},
		{"LlamaBidirectionalModel", true, func(err error) bool { return errors.Is(err, model.ErrUnsupported) }},
	} {
		stored := modeltest.New(t, nil)
		stored.Config = modeltest.Config(t, modeltest.Keys{"architectures": []string{c.class}})
		if delete(stored.Weights, model.HeadName); c.isBare {
			stored = withoutPrefix(stored)
		}
		config, err := model.SpecOf(stored.Open(t))
		if c.expected == nil && (err != nil || !config.Headless) || c.expected != nil && !c.expected(err) {
			t.Errorf("%s, bare %v: got %v", c.class, c.isBare, err)
		}
	}
}

func TestOnlyZeroBiasesThatTheConfigLacksAreDropped(t *testing.T) {
	const attention = "model.layers.0.self_attn."
	m, parts := codectest.RoundToInt4(codectest.Normals(1, 32*32, 0.02), 32, 32), codectest.Tensors{}
	for _, module := range []string{attention + "q_proj", attention + "o_proj", "model.layers.1.self_attn.o_proj"} {
		maps.Copy(parts, codectest.GPTQ.Store(m, module))
		parts[module+".bias"] = codectest.Zeros(safetensors.F16, 32)
	}
	parts["model.layers.1.self_attn.o_proj.bias"] = codectest.Floats(safetensors.F16, slices.Repeat([]float32{1}, 32), 32)
	config := modeltest.Config(t, modeltest.Keys{
		"model_type": "qwen2", "quantization_config": modeltest.Keys{"quant_method": "gptq", "group_size": 32},
	})
	opened := modeltest.Must(model.OpenCheckpoint(t.Context(), storage.Any{}, parts.Write(t, string(config.Bytes()))))(t)
	defer opened.Close()
	if len(opened.Dropped) != 1 || opened.Dropped[0].Name != attention+"o_proj.bias" || len(opened.Weights()) != 5 {
		t.Errorf("dropped %v, and kept %d weights", opened.Dropped, len(opened.Weights()))
	}
}
