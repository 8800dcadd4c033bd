package loading

import (
	"cmp"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/model"
)

// zeroCentredNorms lists model types whose norms multiply by 1 + weight. Gemma 3n and Gemma 4 are not among them.
var zeroCentredNorms = []string{
	"gemma", "gemma2", "gemma3", "vaultgemma", "nemotron", "qwen3_next", "qwen3_5", "qwen3_5_moe",
	"minimax_m3_vl", "muse_glimmer", "muse_spark", "step3p5", "step3p7",
}

// NormOffset returns what loaders add to the stored weights of a model's norms, even if requant cannot run it.
func NormOffset(m *codec.Model) float64 {
	if spec, err := model.ParseConfig(m.Checkpoint.Config); err == nil {
		first := spec.Blocks[0][0]
		return cmp.Or(first.Pre, first.Post).Offset
	}
	var family string
	// A value of the wrong type counts as absent.
	_, _ = m.Checkpoint.Config.Get("model_type", &family)
	_, _ = m.TextConfig().Get("model_type", &family)
	if slices.Contains(zeroCentredNorms, strings.TrimSuffix(family, "_text")) {
		return 1
	}
	return 0
}
