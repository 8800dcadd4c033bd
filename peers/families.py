"""Small models of each family, built by transformers and filled with repeatable weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from goldens.llama import hashed_weight
from harness import read_config, read_tensors, write_checkpoint

SMALL: dict[str, Any] = {
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
EXPERTS: dict[str, Any] = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 8},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "gemma3_text": {"head_dim": 32, "sliding_window": 8, "sliding_window_pattern": 2},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "norm_topk_prob": True, "mlp_only_layers": [0]},
    # As in the real model, 128 does not divide the rows of kv_a_proj_with_mqa.
    "deepseek_v3": EXPERTS
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"q_lora_rank": 128, "kv_lora_rank": 128, "num_key_value_heads": 4}
    | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32},
}
MIXTURES = ["mixtral", "qwen3_moe", "deepseek_v3"]


def write_model(
    folder: Path,
    family: str,
    fused: bool = False,
    weight: Callable[[str, torch.Size], torch.Tensor] = hashed_weight,
    **settings: Any,
) -> Path:
    """Write a BF16 checkpoint inside a folder, with its experts stored apart or fused."""
    config = AutoConfig.for_model(family, **SMALL | FAMILIES.get(family, {}) | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, save_original_format=not fused)
    weights = {}
    for name, stored in read_tensors(folder).items():
        matrix = stored.flatten(0, -2) if stored.dim() > 2 else stored
        values = weight(name, matrix.shape).reshape(stored.shape)
        if name.endswith("norm.weight") and not stored.any():
            values = values - 1  # a norm that starts at 0 multiplies by 1 + weight
        weights[name] = (values / 2 if "_proj" in name else values).to(stored.dtype)
    return write_checkpoint(folder / "model", weights, read_config(folder))
