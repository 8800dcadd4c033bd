package families

import (
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/model/parts"
)

// taskOf reads what a model is for from its class in architectures. A class without a language head must be
// one of transformers' own, such as Qwen3MoeModel, since others may attend in both directions.
func taskOf(config *checkpoint.Config) (parts.Task, error) {
	var classes []string
	if _, err := config.Get("architectures", &classes); err != nil {
		return 0, err
	}
	generates := func(class string) bool {
		return strings.HasSuffix(class, "ForCausalLM") || strings.HasSuffix(class, "ForConditionalGeneration")
	}
	isOwn := func(ending string) bool {
		return slices.ContainsFunc(classes, func(class string) bool {
			name, found := strings.CutSuffix(class, ending)
			return found && stem(name) == stem(typeOf(config))
		})
	}
	switch {
	case isOwn("Model"):
		return parts.Embed, nil
	case len(classes) == 0 || slices.ContainsFunc(classes, generates):
		return parts.Generate, nil
	case isOwn("ForSequenceClassification"), isOwn("ForTokenClassification"):
		return parts.Classify, nil
	}
	return 0, unsupported("architecture %q", classes[0])
}

// stem is what a model type and its classes' names have in common: qwen3_5_text and Qwen3_5 both give qwen35.
func stem(name string) string {
	return strings.TrimSuffix(strings.ReplaceAll(strings.ToLower(name), "_", ""), "text")
}
