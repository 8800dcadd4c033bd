"""Llama, and the families that differ little from it."""

from typing import Any

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
SCALINGS: dict[str, dict[str, Any]] = {
    "linear": {"rope_type": "linear", "factor": 3.0},
    "llama3": {"rope_type": "llama3", "original_max_position_embeddings": 48, **LLAMA3},
    "yarn": YARN,
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4}
QWEN3_MOE = {"model_type": "qwen3_moe", "moe_intermediate_size": 12, "num_experts_per_tok": 2}
DEEPSEEK: dict[str, Any] = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "q_lora_rank": 20,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 12,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
}
GEMMA3: dict[str, Any] = {"model_type": "gemma3_text", "head_dim": 16, "sliding_window": 5}

CASES: dict[str, dict[str, Any]] = {
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True, "num_key_value_heads": None},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
    "llama-wide-heads": {"head_dim": 24, "num_key_value_heads": 1},
    **{
        f"rope-{kind}-v4": {"rope_theta": 500.0, "rope_scaling": scaling}
        for kind, scaling in SCALINGS.items()
    },
    **{
        f"rope-{kind}-v5": {"rope_parameters": {"rope_theta": 500.0, **scaling}}
        for kind, scaling in SCALINGS.items()
    },
    "rope-dynamic-v4": {
        "max_position_embeddings": 8,
        "rope_scaling": {"type": "dynamic", "factor": 2.0},
    },
    "rope-dynamic-unstretched": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "rope-inner-theta-wins": {"rope_theta": 50.0, "rope_parameters": {"rope_theta": 900.0}},
    "rope-scaling-wins": {
        "rope_scaling": SCALINGS["linear"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 900.0},
    },
    "rope-outer-context-wins": {
        "original_max_position_embeddings": 20,
        "rope_scaling": SCALINGS["llama3"],
    },
    "rope-yarn-tuned": {
        "head_dim": 16,
        "rope_parameters": YARN
        | {"beta_fast": 2.0, "beta_slow": 0.25, "truncate": False, "attention_factor": 0.8},
    },
    "rope-yarn-mscale": {
        "rope_parameters": YARN | {"factor": None, "mscale": 2.0, "mscale_all_dim": 0.5}
    },
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "mistral-window": {"model_type": "mistral", "sliding_window": 5},
    "mistral-layer-types": {
        "model_type": "mistral",
        "head_dim": 8,
        "sliding_window": 5,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "qwen2": {"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 0},
    "qwen2-window": {"model_type": "qwen2", "max_window_layers": 1, **QWEN_WINDOW},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3-window-biases": {
        "model_type": "qwen3",
        "head_dim": 16,
        "attention_bias": True,
        "layer_types": ["sliding_attention", "full_attention"],
        **QWEN_WINDOW,
    },
    "mixtral": MIXTRAL,
    "mixtral-window-top1": MIXTRAL | {"sliding_window": 5, "num_experts_per_tok": 1},
    "qwen3-moe-v4": QWEN3_MOE | {"num_experts": 5, "mlp_only_layers": [1], **QWEN_WINDOW},
    "qwen3-moe-v5": QWEN3_MOE
    | {"num_local_experts": 6, "norm_topk_prob": True, "decoder_sparse_step": 2, "head_dim": 16},
    "deepseek-v3": DEEPSEEK,
    "deepseek-v3-yarn": DEEPSEEK
    | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "rms_norm_eps": 0.01},
    "deepseek-v3-plain-query": DEEPSEEK
    | {"q_lora_rank": None, "rope_interleave": False, "n_group": 1, "topk_group": 1},
    "deepseek-v3-biases-unnormalized": DEEPSEEK
    | {
        "attention_bias": True,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.5,
        "n_shared_experts": 2,
        "rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    },
    "gemma3-defaults": GEMMA3 | {"num_hidden_layers": 6},
    "gemma3-v4": GEMMA3
    | {
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 24,
        "rope_theta": 900.0,
        "rope_local_base_freq": 50.0,
        "rope_scaling": SCALINGS["linear"],
    },
    "gemma3-v5-untied-biases": GEMMA3
    | {
        "layer_types": ["full_attention", "sliding_attention"],
        "query_pre_attn_scalar": 40,
        "attention_bias": True,
        "tie_word_embeddings": False,
        "rms_norm_eps": 0.01,
        "rope_parameters": {
            "full_attention": YARN | {"rope_theta": 900.0},
            "sliding_attention": SCALINGS["linear"] | {"rope_theta": 50.0},
        },
    },
}
