"""gpt-oss. Its usual limit of 7 is seldom reached here, so most cases lower it until it bites."""

from typing import Any

from cases.llama import YARN

GPT_OSS: dict[str, Any] = {"model_type": "gpt_oss", "num_local_experts": 6, "sliding_window": 5}

CASES: dict[str, dict[str, Any]] = {
    "gpt-oss-defaults": GPT_OSS,
    "gpt-oss-v4": GPT_OSS
    | {
        "head_dim": 16,
        "num_experts_per_tok": 2,
        "swiglu_limit": 0.75,
        "rope_theta": 500.0,
        "rope_scaling": YARN | {"beta_fast": 2.0, "beta_slow": 0.25, "truncate": False},
    },
    "gpt-oss-v5": GPT_OSS
    | {
        "head_dim": 8,
        "num_key_value_heads": 4,
        "attention_bias": False,
        "tie_word_embeddings": True,
        "layer_types": ["full_attention", "sliding_attention"],
        "swiglu_alpha": 1.2,
        "swiglu_limit": 1.0,
        "rope_parameters": {"rope_type": "default"},
    },
}
