"""Write model/testdata/goldens: what transformers computes on the small models of peers/cases.

The weights are a hash of their names, which model/modeltest repeats in Go, so only configs and
results are stored. Run in peers: python -m goldens.llama [MODULE...]
"""

import json
import re
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from cases import CASES, CASES_BY_MODULE

GOLDENS = Path(__file__).resolve().parents[2] / "model" / "testdata" / "goldens"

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


def hashed_weight(name: str, shape: torch.Size) -> torch.Tensor:
    """Return values that depend on the name alone, sized to keep activations near 1."""
    state = np.arange(shape.numel(), dtype=np.uint64) + np.uint64(zlib.crc32(name.encode()) << 32)
    for _ in range(2):
        state = (state ^ (state >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    uniform = (state >> np.uint64(40)).astype(np.float64) / 2**23 - 1
    if len(shape) == 2:
        values = uniform * 2 / np.sqrt(shape[1])
    elif name.endswith("A_log"):  # heads that remember from one token to hundreds
        values = uniform * 4 - 2
    else:
        values = uniform / 2 + name.endswith(("norm.weight", "layer_scalar"))
    return torch.from_numpy(values.astype(np.float32)).reshape(shape)


def split_experts(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return views in which the fused experts of Gemma 4 and gpt-oss lie apart, as Go sees them."""
    views: dict[str, torch.Tensor] = {}
    for name, tensor in tensors.items():
        stack = name.removesuffix("_bias")
        if f"{stack}_bias" in tensors and tensors.get(stack, tensor).dim() == 3:  # gpt-oss
            experts, projection = stack.rsplit(".", 1)
            leaf = "weight" if name == stack else "bias"
            views |= {f"{experts}.{i}.{projection}.{leaf}": t.t() for i, t in enumerate(tensor)}
            continue
        fused = re.fullmatch(r"(.*\.\d+\.experts)\.(gate_up|down)_proj", name)
        if not fused:
            views[name] = tensor
            continue
        parts = fused[2].split("_")
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                views[f"{fused[1]}.{expert}.{part}_proj.weight"] = rows
    return views


def write_case(folder: Path, case: str) -> None:
    """Write a checkpoint whose config.json is spelled exactly as the case spells it."""
    config = json.dumps(SMALL | CASES[case])
    (folder / "config.json").write_text(config)
    # Saving gives each expert the names that checkpoints use.
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    (folder / "config.json").write_text(config)
    weights = {n: torch.empty(t.shape) for n, t in load_file(folder / "model.safetensors").items()}
    for name, view in split_experts(weights).items():
        view.copy_(hashed_weight(name, view.shape))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def stored_gradients(model: Any) -> dict[str, torch.Tensor]:
    """Return the gradients under a checkpoint's names, by saving them in place of the weights."""
    for buffer in model.buffers():
        buffer.zero_()
    for weight in model.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved = load_file(Path(folder) / "model.safetensors")
        return {name: gradient.clone() for name, gradient in split_experts(saved).items()}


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
    for module in sys.argv[1:] or CASES_BY_MODULE:
        lines = [f'"{case}": {json.dumps(golden(case))}' for case in CASES_BY_MODULE[module]]
        (GOLDENS / f"{module}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
