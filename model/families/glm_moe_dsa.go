package families

import (
	"strings"

	"github.com/requant-project/requant/model/parts"
)

// glmMoEDSA is GLM-5: DeepSeek-V3.2 in which a layer may reuse an earlier indexer's choice, and then has none.
var glmMoEDSA = family{
	defaults: map[string]any{
		"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "rope_interleave": true, "index_n_heads": 32,
		"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256,
		"n_shared_experts": 1, "topk_group": 1, "norm_topk_prob": true,
	},
	fusedExperts: &parts.UsualMLPNames,
	spec: func(k *keys, c *parts.Config) *parts.Spec {
		kinds := glmIndexerKinds(k, c.Layers)
		return indexedDecoder(k, c, func(layer int) bool {
			if kinds[layer] != "full" && kinds[layer] != "shared" {
				k.unsupported("indexer type %q", kinds[layer])
			}
			return kinds[layer] == "full"
		})
	},
}

// glmIndexerKinds reads indexer_types, or else a pattern such as "FFSS", or else how often a layer has an indexer.
func glmIndexerKinds(k *keys, layers int) []string {
	var pattern []string
	if letters, isText := get[any](k, "index_topk_pattern", nil).(string); isText {
		pattern = strings.Fields(strings.NewReplacer("F", " full ", "S", " shared ").Replace(letters))
	} else {
		pattern = get(k, "index_topk_pattern", pattern)
	}
	period, offset := max(get(k, "index_topk_freq", 1), 1), get(k, "index_skip_topk_offset", 2)
	return perLayer(k, "indexer_types", layers, func(layer int) string {
		switch {
		case layer < len(pattern):
			return pattern[layer]
		case pattern != nil:
			k.refuse("index_topk_pattern has %d entries for %d layers", len(pattern), layers)
		case max(layer-offset+1, 0)%period != 0:
			return "shared"
		}
		return "full"
	})
}
