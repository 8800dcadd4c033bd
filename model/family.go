package model

import "slices"

// family declares how one model_type departs from the shared decoder, and what
// transformers assumes for the keys that its config leaves out.
type family struct {
	defaults map[string]any
	// attentionBias and mlpBias say that the config keys of those names are honoured.
	attentionBias, mlpBias bool
	// qkvBias puts a bias on the query, key and value whatever the config says.
	qkvBias bool
	qkNorm  bool
	window  windowRule
	// uniformWindow gives all layers one window: there is no max_window_layers, and layer_types can only agree.
	uniformWindow bool
	// extend, if set, reads the family's own keys and puts in the parts that it has in place of the usual ones.
	extend func(*Config, *configFile) error
}

// windowRule says which layers sliding_window applies to when layer_types is absent.
type windowRule uint8

const (
	neverWindowed windowRule = iota
	alwaysWindowed
	// windowedOnRequest follows use_sliding_window and max_window_layers.
	windowedOnRequest
)

var families = map[string]family{
	"llama":       llama,
	"mistral":     mistral,
	"qwen2":       qwen2,
	"qwen3":       qwen3,
	"mixtral":     mixtral,
	"qwen3_moe":   qwen3MoE,
	"deepseek_v3": deepSeekV3,
}

// windows returns each layer's sliding window, zero where attention is full.
func (f family) windows(file *configFile) ([]int, error) {
	windows := make([]int, file.Layers)
	if f.window == neverWindowed {
		return windows, nil
	}
	size, first := 0, 0
	if file.SlidingWindow != nil && (f.window == alwaysWindowed || file.UseSlidingWindow) {
		if size = *file.SlidingWindow; size <= 0 {
			return nil, refuseConfig("sliding_window is %d, but must be positive or null", size)
		}
	}
	if f.window == windowedOnRequest && !f.uniformWindow {
		first = file.MaxWindowLayers
	}
	if file.LayerTypes != nil && len(file.LayerTypes) != file.Layers {
		return nil, refuseConfig("layer_types has %d entries for %d layers", len(file.LayerTypes), file.Layers)
	}
	for layer := range windows {
		switch {
		case file.LayerTypes == nil:
			if layer >= first {
				windows[layer] = size
			}
		case file.LayerTypes[layer] == "sliding_attention":
			if size == 0 {
				return nil, refuseConfig("layer_types makes layer %d sliding, but the sliding window is off", layer)
			}
			windows[layer] = size
		case file.LayerTypes[layer] != "full_attention":
			return nil, unsupported("layer type %q", file.LayerTypes[layer])
		}
	}
	if f.uniformWindow && slices.Min(windows) != size {
		return nil, unsupported("layer_types that differ from the sliding window of all layers")
	}
	return windows, nil
}
