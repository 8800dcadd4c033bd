"""Dense families that each differ from Llama in a few parts."""

from typing import Any

from cases.llama import YARN

# A padding token's embedding gets no gradient.
NO_PAD: dict[str, Any] = {"pad_token_id": None}
PHI3 = NO_PAD | {"model_type": "phi3"}
LONGROPE = {"short_factor": [1.0, 1.5, 2.5], "long_factor": [2.0, 4.0, 9.0]}
GEMMA2 = {"model_type": "gemma2", "head_dim": 16, "sliding_window": 5}
OLMO3 = NO_PAD | {"model_type": "olmo3", "sliding_window": 5}
SMOLLM3 = NO_PAD | {"model_type": "smollm3"}
MINISTRAL3 = NO_PAD | {"model_type": "ministral3", "head_dim": 16}

CASES: dict[str, dict[str, Any]] = {
    "phi3-window": PHI3 | {"sliding_window": 5},
    # The goldens' text is shorter than 32 tokens, and that of test_llama.py longer.
    "phi3-longrope-v4": PHI3
    | {
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 32,
        "max_position_embeddings": 256,
        "rope_scaling": LONGROPE | {"type": "longrope"},
    },
    "phi3-longrope-v5": PHI3
    | {
        "original_max_position_embeddings": 16,
        "tie_word_embeddings": True,
        "rope_parameters": LONGROPE
        | {"rope_type": "longrope", "partial_rotary_factor": 0.75, "attention_factor": 1.3},
    },
    "gemma2-defaults": GEMMA2,
    "gemma2-tight-caps": GEMMA2
    | {"query_pre_attn_scalar": 8, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma2-no-caps": GEMMA2 | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "granite-defaults": {"model_type": "granite"},
    "granite": {
        "model_type": "granite",
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.22,
        "logits_scaling": 8.0,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "olmo2": NO_PAD | {"model_type": "olmo2", "attention_bias": True},
    "olmo3-v4": OLMO3 | {"num_hidden_layers": 4, "rope_theta": 500000, "rope_scaling": YARN},
    "olmo3-v5": OLMO3
    | {
        "layer_types": ["full_attention", "sliding_attention"],
        "rope_parameters": {
            "full_attention": YARN | {"rope_theta": 900.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
    "smollm3-defaults": SMOLLM3 | {"num_hidden_layers": 4},
    "smollm3-window": SMOLLM3
    | {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 5, "mlp_bias": True},
    "ministral3-defaults": MINISTRAL3,
    "ministral3": MINISTRAL3
    | {
        "sliding_window": 9,
        "rope_parameters": YARN
        | {"original_max_position_embeddings": 6, "llama_4_scaling_beta": 0.4, "rope_theta": 900.0},
    },
}
