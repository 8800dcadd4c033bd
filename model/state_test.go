package model_test

import (
	"slices"
	"testing"

	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

// largeVocabulary needs all the digits of an id, and makes a tied head too large to load whole.
const largeVocabulary = 200_003

func TestTablesReadInPartsGiveWhatWholeOnesDo(t *testing.T) {
	keys := Gemma4(Keys{
		"vocab_size": largeVocabulary, "hidden_size": 8,
		"vocab_size_per_layer_input": largeVocabulary, "hidden_size_per_layer_input": 4,
	})
	windows := [][]int32{{largeVocabulary - 1, 0, 65_535, 65_536, 257, 0}, Tokens(1, 6, largeVocabulary)}
	withStored(t, New(t, keys).Open(t), func(stored *model.Stored) {
		dev, variables := stored.Device, Must(stored.Variables())(t)
		ids := tensor.FromSlice(dev, slices.Concat(windows...), 2, 6)
		rows := variables[stored.Embedding().Name].IndexSelect(0, ids)

		// Calibration stores states in BF16, which must keep the ids.
		first := Must(stored.Embed(windows...))(t).Cast(tensor.BF16).Cast(tensor.F32)
		idsOf := func(state *tensor.Tensor) []float32 { return state.Narrow(-1, state.Dim(-1)-3, 3).Float32s() }
		requireClose(t, "ids", idsOf(first), idsOf(stored.FirstState(ids, rows)), 0)

		state := Must(stored.Run(t.Context(), windows...))(t)
		logitsAndGradient := func(head *model.Head) (logits, gradient []float32) {
			input := state.Copy().Variable()
			output := head.Forward(input)
			output.CrossEntropy(ids).Backward()
			return output.Float32s(), input.Grad().Float32s()
		}
		table := variables[stored.Embedding().Name]
		product := model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor { return x.Linear(table) })
		whole := &model.Head{Norm: stored.NewFinalNorm(variables), Output: stored.NewOutput(product)}
		_, want := logitsAndGradient(whole)
		err := stored.WithHead(func(head *model.Head) error {
			logits, gradient := logitsAndGradient(head)
			requireClose(t, "logits", logits, stored.Logits(variables, ids).Float32s(), 1e-5)
			requireClose(t, "gradient", gradient, want, 1e-5)
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
	})
}

func TestKeysOfALayerThatSharesAnothersAreDropped(t *testing.T) {
	c, window := New(t, Gemma4(Keys{"attention_k_eq_v": false})), Tokens(1, 9, 40)
	want := logits(t, c.Open(t), window)
	for _, module := range []string{"k_proj", "v_proj", "k_norm"} {
		name := ".self_attn." + module + ".weight"
		c.Weights["model.layers.1"+name] = c.Weights["model.layers.0"+name]
	}
	m := Must(model.OpenCheckpoint(t.Context(), storage.Any{}, c.Open(t).Checkpoint.Dir))(t)
	defer m.Close()
	requireClose(t, "logits", logits(t, m, window), want, 0)
	if len(m.Dropped) != 3 {
		t.Errorf("dropped %v", m.Dropped)
	}
}
