package families

import "slices"

// windowSize reads sliding_window, and returns zero if there is none.
func (k *keys) windowSize() int {
	size := get[*int](k, "sliding_window", nil)
	if size == nil {
		return 0
	}
	if *size <= 0 {
		k.refuse("sliding_window is %d, but must be positive or null", *size)
	}
	return *size
}

// windows returns each layer's sliding window, zero where attention is full.
// It follows layer_types, or without that key asks slides.
func (k *keys) windows(layers, size int, slides func(layer int) bool) []int {
	windows, types := make([]int, layers), get[[]string](k, "layer_types", nil)
	if types != nil && len(types) != layers {
		k.refuse("layer_types has %d entries for %d layers", len(types), layers)
		return windows
	}
	for layer := range windows {
		switch {
		case types == nil:
			if slides(layer) {
				windows[layer] = size
			}
		case types[layer] == "sliding_attention":
			if size == 0 {
				k.refuse("layer_types makes layer %d sliding, but the sliding window is off", layer)
			}
			windows[layer] = size
		case types[layer] != "full_attention":
			k.unsupported("layer type %q", types[layer])
		}
	}
	return windows
}

// slidingWindows is windows for a family whose sliding layers cannot do without sliding_window.
func (k *keys) slidingWindows(layers int, slides func(layer int) bool) []int {
	size := k.windowSize()
	return k.windows(layers, size, func(layer int) bool {
		if slides(layer) && size == 0 {
			k.unsupported("sliding layers whose sliding_window is null")
		}
		return slides(layer)
	})
}

func everyLayer(int) bool { return true }

// uniformWindows serves a family in which transformers gives all layers one window, whatever layer_types says.
func (k *keys) uniformWindows(layers, size int) []int {
	windows := k.windows(layers, size, everyLayer)
	if slices.Min(windows) != size {
		k.unsupported("layer_types that differ from the sliding window of all layers")
	}
	return windows
}
