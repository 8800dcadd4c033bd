"""Write model/testdata/goldens.json: what transformers computes on small models of each kind.

The weights are a hash of their names, which model/modeltest repeats in Go, so only configs and
results are stored. Run from anywhere: python peers/goldens/llama.py
"""

import json
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

GOLDENS = Path(__file__).resolve().parents[2] / "model" / "testdata" / "goldens.json"

SMALL: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
TOKENS = [(7 * i * i + 3 * i + 1) % 40 for i in range(24)]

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

# Each case is laid over SMALL.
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


def hashed_weight(name: str, shape: torch.Size) -> torch.Tensor:
    """Return values that depend on the name alone, sized to keep activations near 1."""
    state = np.arange(shape.numel(), dtype=np.uint64) + np.uint64(zlib.crc32(name.encode()) << 32)
    for _ in range(2):
        state = (state ^ (state >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    uniform = (state >> np.uint64(40)).astype(np.float64) / 2**23 - 1
    if len(shape) == 2:
        values = uniform * 2 / np.sqrt(shape[1])
    else:
        values = uniform / 2 + name.endswith("norm.weight")
    return torch.from_numpy(values.astype(np.float32)).reshape(shape)


def write_case(folder: Path, case: str) -> None:
    """Write a checkpoint whose config.json is spelled exactly as the case spells it."""
    config = json.dumps(SMALL | CASES[case])
    (folder / "config.json").write_text(config)
    # Saving gives each expert the names that checkpoints use.
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    (folder / "config.json").write_text(config)
    shapes = {name: t.shape for name, t in load_file(folder / "model.safetensors").items()}
    weights = {name: hashed_weight(name, shape) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def stored_gradients(model: Any) -> dict[str, torch.Tensor]:
    """Return the gradients under a checkpoint's names, where experts are not fused."""
    module, gate, up, down = "mlp", "gate_proj", "up_proj", "down_proj"
    if model.config.model_type == "mixtral":
        module, gate, up, down = "block_sparse_moe", "w1", "w3", "w2"
    gradients = {n: torch.zeros_like(b) for n, b in model.named_buffers() if n.endswith("_bias")}
    for loaded_name, parameter in model.named_parameters():
        name = loaded_name.replace(".mlp.", f".{module}.")
        if parameter.dim() < 3:
            gradients[name] = parameter.grad
            continue
        experts, _, fused = name.rpartition(".")
        parts = [gate, up] if fused == "gate_up_proj" else [down]
        for expert, gradient in enumerate(parameter.grad):
            for part, rows in zip(parts, gradient.chunk(len(parts)), strict=True):
                gradients[f"{experts}.{expert}.{part}.weight"] = rows
    return gradients


def load(folder: Path) -> Any:
    """Load a checkpoint in F32, insisting that every weight is used."""
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"], loading
    return model


def rounded(values: torch.Tensor) -> list[float]:
    return [float(f"{value:.7g}") for value in values.flatten().tolist()]


def golden(case: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        write_case(Path(folder), case)
        model = load(Path(folder))
        tokens = torch.tensor([TOKENS])
        output = model(tokens, labels=tokens)
        output.loss.backward()
    # A gradient is pinned by its product with hashed values, in the order of the names.
    probes = [
        (gradient * hashed_weight("probe", gradient.shape)).sum()
        for _, gradient in sorted(stored_gradients(model).items())
    ]
    return {
        "config": SMALL | CASES[case],
        "tokens": TOKENS,
        "last_logits": rounded(output.logits[0, -1]),
        "loss": rounded(output.loss)[0],
        "gradient_probes": rounded(torch.stack(probes)),
    }


if __name__ == "__main__":
    lines = [f"{json.dumps(case)}: {json.dumps(golden(case))}" for case in CASES]
    GOLDENS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
