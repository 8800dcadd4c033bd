package families

import "github.com/requant-project/requant/model/parts"

// deepSeekV32 is DeepSeek-V3 with an indexer that lets each query read only its best index_topk keys.
var deepSeekV32 = family{
	defaults: map[string]any{
		"max_position_embeddings": 163840, "q_lora_rank": 1536, "rope_interleave": true,
		"n_shared_experts": 1, "n_group": 8, "norm_topk_prob": true, "index_n_heads": 64,
	},
	fusedExperts: &parts.UsualMLPNames,
	spec:         func(k *keys, c *parts.Config) *parts.Spec { return indexedDecoder(k, c, everyLayer) },
}

// indexedDecoder assembles a model with sparse attention, for the windows in which that is still dense.
func indexedDecoder(k *keys, c *parts.Config, hasIndexer func(layer int) bool) *parts.Spec {
	require(k, "rope_interleave", true) // transformers ignores it
	require(k, "mlp_bias", false)
	plain := latentAttention(k, c)
	k.checkSize("q_lora_rank", plain.QueryRank, maxWidth)
	indexed := plain
	indexed.Indexer = parts.Indexer{
		Heads:   k.size("index_n_heads", 0, maxWidth),
		HeadDim: k.size("index_head_dim", 128, maxWidth),
	}
	spec := deepSeekDecoder(k, c, 3, get(k, "num_experts", 256), func(layer int) parts.Branch {
		if hasIndexer(layer) {
			return indexed
		}
		return plain
	})
	spec.DenseTokens = k.size("index_topk", 2048, maxWidth)
	return spec
}
