package architecture

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/formats/checkpoint"
)

func of(t testing.TB, keys string) *Architecture {
	t.Helper()
	config, err := checkpoint.ParseConfig([]byte("{" + keys + "}"))
	if err != nil {
		t.Fatal(err)
	}
	return Of(config)
}

// The stored names are those of published checkpoints, and the paths are what named_modules gives for them.
func TestLocate(t *testing.T) {
	const (
		bert     = `"model_type": "bert", "architectures": ["BertForMaskedLM"]`
		bareBERT = `"model_type": "bert", "architectures": ["BertModel"]`
		t5       = `"model_type": "t5"`
		qwenVL   = `"model_type": "qwen2_5_vl"`
		mixtral  = `"model_type": "mixtral"`
		llava    = `"model_type": "llava", "text_config": {"model_type": "phi"},
			"vision_config": {"model_type": "siglip_vision_model"}`
		query = "encoder.layer.11.attention.self.query"
	)
	for _, test := range []struct {
		config, stored string
		kind           Kind
		path           string
	}{
		{bert, "bert." + query, Linear, "bert." + query},
		{bert, query, Linear, "bert." + query},
		{bareBERT, "bert." + query, Linear, query},
		{bert, "cls.seq_relationship", Head, "cls.seq_relationship"},
		{bert, "bert.embeddings.position_embeddings", Embedding, "bert.embeddings.position_embeddings"},
		{`"model_type": "gpt2"`, "h.0.attn.c_attn", Conv1D, "transformer.h.0.attn.c_attn"},
		{t5, "encoder.block.0.layer.1.DenseReluDense.wi_1", Linear, ""},
		{t5, "encoder.block.0.layer.1.DenseReluDense.wo", Float32, ""},
		{`"model_type": "mamba"`, "backbone.layers.0.mixer.dt_proj", Read, ""},
		{`"model_type": "falcon"`, "transformer.h.0.mlp.dense_h_to_4h", Subclass, ""},
		{qwenVL, "visual.blocks.3.attn.qkv", Tower, "model.visual.blocks.3.attn.qkv"},
		{qwenVL, "model.layers.3.mlp.up_proj", Linear, "model.language_model.layers.3.mlp.up_proj"},
		{qwenVL, "model.language_model.layers.3.mlp.up_proj", Linear, ""},
		{llava, "language_model.model.layers.0.mlp.fc1", Linear, "model.language_model.layers.0.mlp.fc1"},
		{llava, "language_model.lm_head", Head, "lm_head"},
		{llava, "vision_tower.vision_model.head.mlp.fc1", Head, "model.vision_tower.head.mlp.fc1"},
		{`"model_type": "clip"`, "vision_model.encoder.layers.0.mlp.fc1", Tower, ""},
		{`"model_type": "clip", "architectures": ["CLIPForImageClassification"]`,
			"vision_model.encoder.layers.0.mlp.fc1", Linear, ""},
		{mixtral, "model.layers.0.block_sparse_moe.experts.7.w3", Experts, "model.layers.0.mlp.experts"},
		{mixtral, "model.layers.0.block_sparse_moe.gate", Unknown, "model.layers.0.mlp.gate"},
	} {
		if test.path == "" {
			test.path = test.stored
		}
		got := of(t, test.config).Locate(test.stored + ".weight")
		if got.Kind != test.kind || !slices.Equal(got.Paths, []string{test.path}) {
			t.Errorf("%s in {%s}: got %+v, want %q at %s", test.stored, test.config, got, test.kind, test.path)
		}
	}
}

func TestRemoteCodeIsNotInTheTable(t *testing.T) {
	const ownCode = `"auto_map": {"AutoModelForCausalLM": "modeling.Own"}, "model_type": "phi", "architectures": `
	for keys, isKnown := range map[string]bool{
		`"model_type": "internlm2"`:    false,
		`"model_type": "ber"`:          false,
		`"model_type": 3`:              false,
		ownCode + `["Own"]`:            false,
		ownCode + `["PhiForCausalLM"]`: true,
	} {
		if got := of(t, keys) != nil; got != isKnown {
			t.Errorf("{%s} is known: %v", keys, got)
		}
	}
}

func TestAConfigMayNestWithoutEnd(t *testing.T) {
	const level = `"model_type": "llava", "text_config": {`
	if arch := of(t, strings.Repeat(level, 200)+strings.Repeat("}", 200)); arch.Output() != "lm_head" {
		t.Errorf("the head is %q", arch.Output())
	}
}

func TestEveryRuleCompiles(t *testing.T) {
	for line := range strings.Lines(table) {
		var entry renamesEntry
		if err := json.Unmarshal([]byte(line), &entry); err != nil {
			t.Fatal(err)
		}
		for _, rule := range entry.Rules {
			newRule(rule, nil)
		}
	}
}

func TestTheTableIsOfThePinnedTransformers(t *testing.T) {
	requirements, err := os.ReadFile("../../peers/requirements.txt")
	if err != nil {
		t.Fatal(err)
	}
	_, rest, _ := strings.Cut(string(requirements), "\ntransformers==")
	if pinned := strings.Fields(rest)[0]; !strings.HasPrefix(table, `{"transformers":"`+pinned+`"}`) {
		t.Errorf("the table is not of transformers %s: run `make architecture-table`", pinned)
	}
}

func BenchmarkOf(b *testing.B) {
	for b.Loop() {
		of(b, `"model_type": "bert"`)
	}
}
