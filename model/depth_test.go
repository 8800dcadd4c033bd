package model_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/model"
)

func TestTwoListsOfLayersGetNoNote(t *testing.T) {
	layer := codectest.Zeros(safetensors.F32, 2)
	parts := codectest.Tensors{"low.layers.0.weight": layer, "high.layers.0.weight": layer}
	if notes := model.DepthNotes(codectest.Open(t, parts.Write(t, `{"num_hidden_layers": 2}`))); notes != nil {
		t.Errorf("got %q", notes)
	}
}

func TestLayersThatTheConfigDoesNotNameAreNoted(t *testing.T) {
	for _, c := range []struct{ stack, config, phrase string }{
		{"model.layers", `{"num_hidden_layers": 4}`, ""},
		{"model.layers", `{"num_hidden_layers": 2}`, "names 2 layers, but model.layers holds 4. Loaders ignore the last 2"},
		{"layers", `{"num_hidden_layers": 6}`, "fill the 2 missing ones"},
		{"transformer.h", `{"n_layer": 3}`, "ignore the last 1"},
		{"model.layers", `{"num_hidden_layers": 3, "num_nextn_predict_layers": 1}`, ""},
		{"model.layers", `{"num_hidden_layers": 4, "num_nextn_predict_layers": 1}`, ""},
		{"model.layers", `{"num_hidden_layers": 2, "num_nextn_predict_layers": 1}`, "ignore the last 1"},
		{"model.layers", `{"num_hidden_layers": 8, "num_layers": 4}`, ""},
		{"model.language_model.layers", `{"text_config": {"num_hidden_layers": 4}}`, ""},
		{"model.language_model.layers", `{"text_config": {"num_hidden_layers": 1}}`, "ignore the last 3"},
		{"decoder.block", `{"num_layers": 2, "is_encoder_decoder": true}`, ""},
		{"model.layers", `{}`, ""},
	} {
		parts := codectest.Tensors{"vision_tower.layers.0.weight": codectest.Zeros(safetensors.F32, 64)}
		for layer := range 4 {
			parts[fmt.Sprintf("%s.%d.mlp.weight", c.stack, layer)] = codectest.Zeros(safetensors.F32, 2)
		}
		notes := strings.Join(model.DepthNotes(codectest.Open(t, parts.Write(t, c.config))), " ")
		if !strings.Contains(notes, c.phrase) || c.phrase == "" && notes != "" {
			t.Errorf("%s under %s: got %q, want %q", c.stack, c.config, notes, c.phrase)
		}
	}
}
