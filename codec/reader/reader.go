// Package reader opens a checkpoint as a model, whatever the formats and the naming of its weights.
package reader

import (
	"context"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/storage"
)

// Open groups the tensors of a checkpoint that has just been opened into weights, and closes it on failure.
// It reads headers, the config and small records of shapes, and refuses a quantization that it cannot decode.
func Open(source *checkpoint.Checkpoint, err error) (*codec.Model, error) {
	if err != nil {
		return nil, err
	}
	model, err := format.Read(source)
	if err == nil {
		dropTiedHead(model)
		model, err = view.FromMistral(view.KimiLayers(view.MixtralExperts(model)))
	}
	if err != nil {
		source.Close()
	}
	return model, err
}

// OpenPath opens the checkpoint at a path as a Model, which the caller closes. ctx is as for checkpoint.Open.
func OpenPath(ctx context.Context, store storage.Reader, path string) (*codec.Model, error) {
	return Open(checkpoint.Open(ctx, store, path))
}

// DescribesQuantization reports whether a file of a model's folder would make a loader expect the model's format.
func DescribesQuantization(m *codec.Model, path string) bool {
	if path != view.MistralParams {
		return format.IsSettingsFile(path)
	}
	if m.IsTranslated {
		return true
	}
	params, _ := m.Checkpoint.ReadObject(path) // one that cannot be parsed misleads no loader
	_, isQuantized := params.Raw("quantization")
	return isQuantized
}

// dropTiedHead leaves out a tied head that is only a second name for the embedding's bytes, as in a PyTorch
// pickle. save_pretrained does likewise, and an output would otherwise store the matrix twice.
func dropTiedHead(m *codec.Model) {
	var tied bool
	_, _ = m.Checkpoint.Config.Get("tie_word_embeddings", &tied) // a head is kept unless this is plainly true
	head, found := m.Weight("lm_head.weight")
	if !tied || !found {
		return
	}
	isEmbedding := func(w *codec.Weight) bool { return w != head && w.Parts[0].SharesBytes(head.Parts[0]) }
	if slices.ContainsFunc(m.Weights(), isEmbedding) {
		m.Drop("is tied to the embedding, and shares its storage", head)
	}
}
