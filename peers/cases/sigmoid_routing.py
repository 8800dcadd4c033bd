"""The relatives of DeepSeek-V3."""

from typing import Any

from cases.llama import DEEPSEEK, YARN

EXPERTS = {"moe_intermediate_size": 12, "n_routed_experts": 9}
GLM4 = EXPERTS | {"model_type": "glm4_moe", "head_dim": 16}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 20, "kv_lora_rank": 12, "qk_rope_head_dim": 8}
INDEXER = {"index_n_heads": 3, "index_head_dim": 12}
GLM5 = EXPERTS | LATENT | INDEXER | {"model_type": "glm_moe_dsa", "num_hidden_layers": 4}
MINIMAX = {"model_type": "minimax_m2", "num_local_experts": 9}

CASES: dict[str, dict[str, Any]] = {
    "glm4-moe-defaults": GLM4,
    "glm4-moe": GLM4
    | {
        "attention_bias": True,
        "use_qk_norm": True,
        "partial_rotary_factor": 0.25,
        "first_k_dense_replace": 0,
        "num_experts_per_tok": 2,
        "routed_scaling_factor": 2.5,
        "rope_scaling": YARN,
    },
    "glm4-moe-lite-defaults": EXPERTS | LATENT | {"model_type": "glm4_moe_lite"},
    "glm4-moe-lite": DEEPSEEK
    | {"model_type": "glm4_moe_lite", "mlp_layer_types": ["sparse", "dense"]},
    "glm5-defaults": GLM5,
    "glm5-pattern": GLM5 | {"index_topk_pattern": "FSFS", "first_k_dense_replace": 1},
    "glm5-period": GLM5 | {"index_topk_freq": 2, "index_skip_topk_offset": 1},
    "deepseek-v32": DEEPSEEK
    | INDEXER
    | {"model_type": "deepseek_v32", "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "minimax-m2-defaults": MINIMAX,
    "minimax-m2": MINIMAX | {"head_dim": 16, "rotary_dim": 8, "num_experts_per_tok": 2},
}
