"""Compare the parameters that vLLM's load_weights filled with the tensors of the checkpoint."""

import re
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.functional import QuantState, dequantize_blockwise

from harness import Tensors, read_config, read_tensors

FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
# The second names are Mixtral's.
EXPERT_PARTS = {"w13": ("gate_proj", "up_proj", "w1", "w3"), "w2": ("down_proj", "w2")}
EXPERT_PARAMETER = re.compile(r"(.*\.experts)\.routed_experts\.(w13|w2)_(\w+)")
# AWQ's GEMM layout has the outputs on the second axis.
TRANSPOSED = ("qweight", "qzeros", "scales")
# A checkpoint has these only if it quantizes the key-value cache.
CACHE_SCALE = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$")


def weights_of(model: Any) -> Tensors:
    return {name: p for name, p in model.named_parameters() if not CACHE_SCALE.search(name)}


def poison(model: Any) -> None:
    """Set every bit, which is NaN in each float type, so that no initial value passes as loaded."""
    for parameter in weights_of(model).values():
        parameter.data.view(torch.uint8).fill_(255)


def stored_names(parameter: str, stored: Tensors) -> list[list[str]]:
    """Name the tensors that a parameter is made of: a list for each expert, or just one list."""
    if match := EXPERT_PARAMETER.fullmatch(parameter):
        experts, matrix, leaf = match.groups()
        numbers = {int(m[1]) for name in stored if (m := re.match(rf"{experts}\.(\d+)\.", name))}
        candidates = [
            [f"{experts}.{number}.{part}.{leaf}" for part in EXPERT_PARTS[matrix]]
            for number in sorted(numbers)
        ]
    else:
        *parents, module, leaf = parameter.split(".")
        parts = (module, *FUSED.get(module, ()))
        candidates = [[".".join([*parents, part, leaf]) for part in parts]]
    return [[name for name in names if name in stored] for names in candidates]


def join(names: list[str], stored: Tensors) -> torch.Tensor:
    # Each part's shape overwrites the one before, and vLLM reads tensors sorted by name.
    if names[0].endswith(".weight_shape"):
        return stored[max(names)]
    return torch.cat([stored[name] for name in names], int(names[0].endswith(TRANSPOSED)))


def nf4_state_names(weight: str, stored: Tensors) -> list[str]:
    return [name for name in stored if name.startswith(weight + ".")]


def stored_absmax(weight: str, stored: Tensors) -> torch.Tensor:
    tensors = {name: stored[name] for name in nf4_state_names(weight, stored)}
    state = QuantState.from_dict(tensors, device="cpu")
    if state.nested:
        return dequantize_blockwise(state.absmax, state.state2) + state.offset
    return state.absmax


def loaded_absmax(parameter: Any) -> torch.Tensor:
    """Return the NF4 scales, which the plugin keeps in one state, or in one for each fused part."""
    states = parameter.bnb_quant_state
    if isinstance(states, dict):
        return torch.cat([states[part].absmax for part in sorted(states)])
    return states.absmax


def holds(parameter: torch.Tensor, expected: torch.Tensor) -> bool:
    """Compare values after the cast that loading does, as of F16 scales to BF16."""
    loaded = parameter.data.flatten()
    return torch.equal(loaded.double(), expected.to(loaded.dtype).double())


def find_faults(model: Any, folder: Path) -> list[str]:
    """List each parameter that differs from the checkpoint, and each tensor that went unused."""
    stored = read_tensors(folder)
    faults, used = [], set()
    for name, parameter in weights_of(model).items():
        experts = stored_names(name, stored)
        if not experts or not all(experts):
            faults.append(f"{name} is not in the checkpoint")
            continue
        parts = [part for names in experts for part in names]
        used.update(parts)
        if not holds(parameter, torch.cat([join(names, stored).flatten() for names in experts])):
            faults.append(f"{name} differs from the checkpoint")
        elif hasattr(parameter, "bnb_quant_state"):
            used.update(state for part in parts for state in nf4_state_names(part, stored))
            absmax = torch.cat([stored_absmax(part, stored) for part in parts])
            if not holds(loaded_absmax(parameter), absmax):
                faults.append(f"the scales of {name} differ from the checkpoint")
    # A layer after the last is for multi-token prediction, and vLLM loads it as another model.
    config = read_config(folder)
    draft_layer = f"model.layers.{config.get('text_config', config).get('num_hidden_layers')}."
    unused = [name for name in stored if name not in used and not name.startswith(draft_layer)]
    return faults + [f"{name} was not loaded" for name in unused]
