"""Gemma 4, in the shapes of its published sizes and in both spellings of its config."""

from typing import Any

SLIDING, FULL = "sliding_attention", "full_attention"
# Scores are not scaled, so with these weights attention is sharp enough for rounding to move the
# gradients of a deep model by 1e-4. A large epsilon shortens queries and keys.
SOFT = {"rms_norm_eps": 1.0}
GEMMA4: dict[str, Any] = {
    "model_type": "gemma4_text",
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 5,
    "hidden_size_per_layer_input": 0,
}
PER_LAYER_INPUTS = {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 44}
EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 12,
}
# The last layer is full whatever the list says. Layers 1 and 2 share their keys, and 0 does not.
SHARED_KEYS: dict[str, Any] = {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL, SLIDING],
    "num_kv_shared_layers": 3,
}
KEYS_ARE_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

CASES: dict[str, dict[str, Any]] = {
    "gemma4-defaults": SOFT
    | {
        "model_type": "gemma4_text",
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "vocab_size_per_layer_input": 40,
    },
    "gemma4-shared-keys-per-layer-inputs": GEMMA4
    | SHARED_KEYS
    | PER_LAYER_INPUTS
    | {"use_double_wide_mlp": True, "final_logit_softcapping": 2.0}
    | SOFT,
    "gemma4-experts": GEMMA4 | EXPERTS | KEYS_ARE_VALUES | {"rms_norm_eps": 0.01},
    "gemma4-resaved-untied-biases": GEMMA4
    | {
        "num_hidden_layers": 3,
        "layer_types": [FULL, SLIDING, FULL],
        "per_layer_config": {
            "00": {"head_dim": 20, "num_key_value_heads": 4},
            "02": {"head_dim": 20, "num_key_value_heads": 4},
        },
        "rope_parameters": {
            FULL: {
                "rope_type": "proportional",
                "partial_rotary_factor": 0.55,
                "rope_theta": 90.0,
                "factor": 2.0,
            },
            SLIDING: {"rope_type": "default", "rope_theta": 50.0},
        },
        "attention_bias": True,
        "tie_word_embeddings": False,
    },
    "gemma4-unified": GEMMA4
    | SHARED_KEYS
    | KEYS_ARE_VALUES
    | SOFT
    | {"model_type": "gemma4_unified_text", "use_bidirectional_attention": "vision"},
}
