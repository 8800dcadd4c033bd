"""Nemotron-H: one branch in each layer, of Mamba-2, attention, an MLP or experts."""

from typing import Any

MAMBA: dict[str, Any] = {
    "model_type": "nemotron_h",
    "head_dim": 8,
    "mamba_num_heads": 6,
    "mamba_head_dim": 10,
    "ssm_state_size": 12,
    "n_groups": 2,
    "chunk_size": 16,
    "use_cache": False,  # its cache needs an attention layer
}
EXPERTS = MAMBA | {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 12,
    "moe_shared_expert_intermediate_size": 20,
}

CASES: dict[str, dict[str, Any]] = {
    "nemotron_h": MAMBA | {"hybrid_override_pattern": "M-*M", "num_hidden_layers": 4},
    "nemotron_h-biases-and-older-keys": MAMBA
    | {
        "layers_block_type": ["mamba", "attention", "mlp"],
        "use_bias": True,
        "mlp_bias": True,
        "mamba_conv_bias": False,
        "mamba_d_conv": 3,
        "mamba_n_groups": 3,
        "layer_norm_epsilon": 0.01,
        # About half of the time steps are shorter.
        "time_step_min": 0.7,
    },
    "nemotron_h-experts": EXPERTS | {"hybrid_override_pattern": "ME"},
    "nemotron_h-latent-experts": EXPERTS
    | {
        "layers_block_type": ["moe", "linear_attention", "moe"],
        "moe_latent_size": 16,
        "n_group": 2,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": False,
    },
}
