package model

// qwen2 adds biases to the query, key and value.
var qwen2 = family{
	defaults: map[string]any{"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
	qkvBias:  true,
	window:   windowedOnRequest,
}
