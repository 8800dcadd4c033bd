package families

import "github.com/requant-project/requant/tensor"

// Limits that no real model nears, which keep a recurrent layer's widths within maxWidth.
const (
	maxScanHeads = maxWidth / tensor.MaxScanDim
	maxTaps      = 1 << 8
)

// The layer types of models that mix attention with recurrent layers.
const (
	fullAttention   = "full_attention"
	linearAttention = "linear_attention"
)

// olderLayerTypes are the names that transformers still accepts for those.
var olderLayerTypes = map[string]string{"attention": fullAttention, "mamba": linearAttention}

// scanDim reads the length of one side of a head's state.
func (k *keys) scanDim(key string, fallback int) int {
	width := k.size(key, fallback, maxWidth)
	if width > tensor.MaxScanDim {
		k.unsupported("%s %d (the most is %d)", key, width, tensor.MaxScanDim)
	}
	return width
}
