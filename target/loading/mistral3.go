package loading

import "github.com/requant-project/requant/codec"

// VLLMLacksBlockFP8 reports whether a model is a Mistral 3. vLLM renames its weight_scale_inv to weight_scale, as suits
// the published models' one scale for each tensor, and then finds no parameter for the scales of blocks.
func VLLMLacksBlockFP8(m *codec.Model) bool {
	var modelType string
	_, _ = m.Checkpoint.Config.Get("model_type", &modelType) // any other value is no Mistral 3
	return modelType == "mistral3"
}

func hasBlockScales(m *codec.Model) bool {
	var block []int
	_, _ = m.Quantization.Get("weight_block_size", &block) // parseSettings reports a value of another type
	return m.Method == "fp8" && len(block) > 0
}
