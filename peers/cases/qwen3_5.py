"""Qwen3.5 and Qwen3-Next: Gated DeltaNet among gated attention layers."""

from typing import Any

HYBRID: dict[str, Any] = {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 10,
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
    "shared_expert_intermediate_size": 20,
}
DENSE = HYBRID | {"model_type": "qwen3_5_text"}
NEXT = HYBRID | EXPERTS | {"model_type": "qwen3_next"}

CASES: dict[str, dict[str, Any]] = {
    "qwen3_5": DENSE,
    "qwen3_5-as-published": DENSE
    | {
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "linear_attention", "linear_attention"],
        "attn_output_gate": True,
        # With less, a head whose output nearly cancels leaves F32 gradients 1e-3 off on both sides.
        "rms_norm_eps": 1e-3,
        "tie_word_embeddings": True,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.5,
            "mrope_section": [2, 1, 1],
            "mrope_interleaved": True,
        },
    },
    "qwen3_5-equal-heads": DENSE
    | {
        "num_key_value_heads": 4,
        "linear_num_key_heads": 6,
        "linear_conv_kernel_dim": 2,
        "attention_bias": True,
        "rms_norm_eps": 0.01,
    },
    "qwen3_5_moe": HYBRID | EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "qwen3_next": NEXT,
    "qwen3_next-some-dense": NEXT
    | {
        "mlp_only_layers": [0],
        "norm_topk_prob": False,
        "partial_rotary_factor": 0.5,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 16,
        },
    },
}
