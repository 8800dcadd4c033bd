package modeltest

import (
	"maps"
	"strings"
	"testing"

	"github.com/requant-project/requant/model"
)

var mixtures = map[string]Keys{
	"mixtral":   {"num_local_experts": 4},
	"qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
	"deepseek_v3": {
		"num_key_value_heads": 4, "q_lora_rank": 20, "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8,
		"v_head_dim":            10,
		"first_k_dense_replace": 1, "moe_intermediate_size": 12, "n_routed_experts": 12, "n_group": 4, "topk_group": 2,
		"num_experts_per_tok": 3,
	},
}

// Mixture returns the keys of a small model of a family with experts, with the given keys laid over them.
func Mixture(family string, keys Keys) Keys {
	all := Keys{"model_type": family}
	maps.Copy(all, mixtures[family])
	maps.Copy(all, keys)
	return all
}

// Fused returns the model as transformers 5 holds it, with each block's experts in two 3-D tensors.
func (c Checkpoint) Fused(t testing.TB) Checkpoint {
	t.Helper()
	config, weights := Must(model.ParseConfig(c.Config))(t), maps.Clone(c.Weights)
	for _, linear := range config.Linears() {
		if linear.Role != model.Routed {
			continue
		}
		name, rows := linear.Fused+".gate_up_proj", 2*linear.Outputs
		if strings.HasSuffix(linear.Module, "down_proj") || strings.HasSuffix(linear.Module, "w2") {
			name, rows = linear.Fused+".down_proj", linear.Outputs
		}
		weights[name] = Weight{[]int{config.Experts().Count, rows, linear.Inputs},
			append(weights[name].Values, weights[linear.Module+".weight"].Values...)}
		delete(weights, linear.Module+".weight")
	}
	fused := Checkpoint{c.Config, map[string]Weight{}}
	for name, weight := range weights {
		fused.Weights[strings.Replace(name, "block_sparse_moe", "mlp", 1)] = weight
	}
	return fused
}
