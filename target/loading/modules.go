package loading

import (
	"cmp"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/target/architecture"
)

// modules is what a config tells of the modules that transformers builds.
type modules struct {
	// arch is nil for a model type that transformers lacks. The other fields then serve for a guess.
	arch   *architecture.Architecture
	class  string
	blocks int
	// isWrapper says that the decoder sits beside other models, such as a vision tower.
	isWrapper bool
	// isFamily says that requant runs the model.
	isFamily bool
}

func readModules(config *checkpoint.Config) modules {
	m := modules{arch: architecture.Of(config)}
	var classes []string
	var text struct {
		Blocks int `json:"num_hidden_layers"`
	}
	// A key of the wrong type counts as absent: the comparison with the source's config reports it.
	_, _ = config.Get("architectures", &classes)
	_, _ = config.Get("num_hidden_layers", &m.blocks)
	_, _ = config.Get("text_config", &text)
	m.blocks = cmp.Or(text.Blocks, m.blocks)
	if len(classes) > 0 {
		m.class = classes[0]
	}
	m.isWrapper = slices.ContainsFunc(config.Keys(), func(key string) bool {
		return key == "text_config" || key == "vision_config" || key == "audio_config"
	})
	_, err := model.ParseConfig(config)
	m.isFamily = err == nil
	return m
}

// outputHead returns the path of the head that a checkpoint need not store, or "" if the model has none.
func (m modules) outputHead(layers []*layer) string {
	if m.arch != nil {
		return m.arch.Output()
	}
	generates := m.class == "" || strings.HasSuffix(m.class, "ForCausalLM") ||
		strings.HasSuffix(m.class, "ForConditionalGeneration")
	if generates && slices.ContainsFunc(layers, func(l *layer) bool { return decoderEmbedding.MatchString(l.path) }) {
		return "lm_head"
	}
	return ""
}

// place gives a layer its paths in transformers.
func (m modules) place(l *layer) {
	if m.arch != nil {
		if location := m.arch.Locate(l.weight.Name); location.Kind != architecture.Unknown {
			l.placeAt(location)
			return
		}
	}
	stored := l.path
	if l.kind == expert {
		stored = l.fused
	}
	l.inTransformers = m.guessPaths(stored)
	isUsual := l.kind == head || !m.isWrapper && (m.isFamily || l.kind != expert && commonLinear.MatchString(l.path))
	l.isPathSure = isUsual && m.arch == nil
}

// placeAt corrects what a layer's name suggests by what the table of architectures knows.
func (l *layer) placeAt(location architecture.Location) {
	l.inTransformers, l.isPathSure = location.Paths, true
	switch kind := location.Kind; {
	case !location.IsLoaded:
		l.kind = unknown
	case kind == architecture.Embedding:
		l.kind = embedding
	case kind == architecture.Subclass, kind == architecture.Float32:
		l.kind = unknown // only some loaders need an entry for these
	case kind == architecture.Head && !l.isPacked():
		l.kind = head
	case kind == architecture.Linear && l.kind == expert:
		l.kind, l.fused, l.isSwapped = linear, "", true
	case kind == architecture.Linear, kind == architecture.Tower,
		kind == architecture.Router, kind == architecture.Read:
		l.isSwapped = l.kind != expert
	}
}

// guessPaths returns the paths that a stored module may have in transformers, the likeliest first.
func (m modules) guessPaths(stored string) []string {
	inDecoder := strings.TrimPrefix(stored, "model.")
	switch {
	case m.isWrapper, !strings.HasPrefix(inDecoder, "layers.") && inDecoder != "embed_tokens":
		return []string{stored}
	case strings.HasSuffix(m.class, "Model"):
		return []string{inDecoder} // the class is the bare decoder
	}
	return []string{"model." + inDecoder, stored}
}
