package model

// mistral adds a sliding window.
var mistral = family{
	defaults: map[string]any{"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
	window:   alwaysWindowed,
}
