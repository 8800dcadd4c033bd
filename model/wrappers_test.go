package model_test

import (
	"errors"
	"maps"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
)

// wrap puts a decoder under a root, beside a tower whose names end as its own do.
func wrap(t *testing.T, decoder Checkpoint, outer Keys, root, head string) Checkpoint {
	t.Helper()
	const tower = "vision_tower.layers.0.self_attn.q_proj.weight"
	wrapped := Checkpoint{Config: Config(t, outer), Weights: map[string]Weight{tower: Hashed(tower, 4, 4)}}
	Must(0, wrapped.Config.Set("text_config", decoder.Config))(t)
	for name, weight := range decoder.Weights {
		if inner, inDecoder := strings.CutPrefix(name, "model."); inDecoder {
			wrapped.Weights[root+inner] = weight
		} else {
			wrapped.Weights[head] = weight
		}
	}
	return wrapped
}

func TestEverySpellingOfAWrapperGivesItsDecodersLogits(t *testing.T) {
	tokens := Tokens(1, 8, 40)
	for _, tied := range []bool{false, true} {
		decoder := New(t, Keys{"tie_word_embeddings": tied, "rope_theta": 50, "num_hidden_layers": 1})
		want := logits(t, decoder.Open(t), tokens)
		Must(0, decoder.Config.Set("tie_word_embeddings", !tied))(t) // only the wrapper's key counts
		for root, head := range map[string]string{
			"model.": model.HeadName, "model.language_model.": model.HeadName, "model.text_model.": model.HeadName,
			"language_model.model.": "language_model.lm_head.weight",
		} {
			wrapped := wrap(t, decoder, Keys{"model_type": "idefics3", "tie_word_embeddings": tied}, root, head)
			codectest.SameBits(t, logits(t, wrapped.Open(t), tokens), want)
		}
	}
}

// Mistral 3's published configs leave tie_word_embeddings at its default, which is true, and store another head.
func TestAWrappersStoredHeadWinsOverItsDefault(t *testing.T) {
	decoder, tokens := New(t, Keys{"model_type": "mistral"}), Tokens(1, 8, 40)
	outer := Keys{"model_type": "mistral3"}
	wrapped := wrap(t, decoder, outer, "language_model.model.", "language_model.lm_head.weight")
	codectest.SameBits(t, logits(t, wrapped.Open(t), tokens), logits(t, decoder.Open(t), tokens))
}

func TestAWrapperThatCannotRunSaysWhy(t *testing.T) {
	isUnsupported := func(err error) bool { return errors.Is(err, model.ErrUnsupported) }
	for reason, c := range map[string]struct {
		outer, text Keys
		expected    func(error) bool
	}{
		`"falcon"`:           {Keys{"model_type": "mistral3"}, Keys{"model_type": "falcon"}, isUnsupported},
		"text_config":        {Keys{"model_type": "gemma3"}, nil, isUnsupported},
		"use_sliding_window": {Keys{"model_type": "qwen3_vl"}, Keys{"use_sliding_window": true}, isUnsupported},
		"norm_topk_prob":     {Keys{"model_type": "qwen3_vl_moe"}, Keys{"norm_topk_prob": false}, isUnsupported},
		"ColQwen3": {
			Keys{"model_type": "qwen3_vl", "architectures": []string{"ColQwen3"}}, Keys{}, isUnsupported,
		},
		"hidden_size": {Keys{"model_type": "qwen3_vl"}, Keys{"hidden_size": -1}, job.IsRefusal},
		"model_type":  {Keys{"model_type": "mistral3"}, Keys{"model_type": 3}, job.IsRefusal},
	} {
		keys := maps.Clone(c.outer)
		keys["text_config"] = c.text
		if _, err := model.ParseConfig(Config(t, keys)); !c.expected(err) || !strings.Contains(err.Error(), reason) {
			t.Errorf("%s: got %v", reason, err)
		}
	}
}
