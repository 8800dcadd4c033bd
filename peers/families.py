"""Small models of each family, built by transformers and filled with repeatable weights."""

import json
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
SMALL_MODELS = Path(__file__).resolve().parents[1] / "model" / "modeltest" / "fixture" / "small"
# Settings that the Go tests' models lack, whose outputs' bytes are pinned.
FURTHER: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 8},
    "gemma3_text": {"tie_word_embeddings": True},
    "qwen3_moe": {"mlp_only_layers": [0]},
    "deepseek_v3": {"num_key_value_heads": 4, "qk_rope_head_dim": 32},
}
FAMILIES: dict[str, dict[str, Any]] = {
    path.stem: json.loads(path.read_text()) | FURTHER.get(path.stem, {})
    for path in sorted(SMALL_MODELS.glob("*.json"))
    if path.stem != "gpt_oss"  # its experts need other flags, and it has tests of its own
}
MIXTURES = [name for name, keys in FAMILIES.items() if any("experts" in key for key in keys)]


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
    return write_filled(folder, model, fused, weight)


def write_filled(
    folder: Path,
    model: Any,
    fused: bool = False,
    weight: Callable[[str, torch.Size], torch.Tensor] = hashed_weight,
) -> Path:
    """Write a model with repeatable weights. `fused` keeps the names that they have in memory."""
    model.save_pretrained(folder, save_original_format=not fused)
    weights = {}
    for name, stored in read_tensors(folder).items():
        matrix = stored.flatten(0, -2) if stored.dim() > 2 else stored
        values = weight(name, matrix.shape).reshape(stored.shape)
        if name.endswith("norm.weight") and not stored.any():
            values = values - 1  # a norm that starts at 0 multiplies by 1 + weight
        weights[name] = (values / 2 if "_proj" in name else values).to(stored.dtype)
    return write_checkpoint(folder / "model", weights, read_config(folder))
