package model

// qwen3 normalizes each query and key head.
var qwen3 = family{
	defaults:      map[string]any{"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096, "max_window_layers": 28},
	attentionBias: true,
	qkNorm:        true,
	window:        windowedOnRequest,
}
