package model

// llama is the shared decoder as it is, for Llama 2 and 3.
var llama = family{
	defaults:      map[string]any{"max_position_embeddings": 2048},
	attentionBias: true,
	mlpBias:       true,
}
