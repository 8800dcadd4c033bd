package modeltest

import "maps"

// Gemma4 returns the keys of a small model with every part that Gemma 4 can have, with the given keys laid over them.
// Its second block takes the keys of its first, and both have per-layer inputs and experts beside the MLP.
func Gemma4(keys Keys) Keys {
	all := Keys{
		"model_type": "gemma4_text", "head_dim": 8, "global_head_dim": 16, "sliding_window": 5,
		"layer_types": []string{"full_attention", "full_attention"}, "num_kv_shared_layers": 1,
		"attention_k_eq_v": true, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 256,
		"enable_moe_block": true, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32,
		"final_logit_softcapping": 3,
	}
	maps.Copy(all, keys)
	return all
}
