"""A small gpt-oss, in BF16 and with its experts in MXFP4 as OpenAI ships them."""

from pathlib import Path
from typing import Any

import torch

from families import write_model
from goldens.llama import hashed_weight
from harness import read_config, read_tensors, write_checkpoint

# As with the real 2880, 64 divides the widths and 128 does not. The limit is the only one in vLLM.
SETTINGS: dict[str, Any] = {
    "hidden_size": 192,
    "intermediate_size": 320,
    "head_dim": 64,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 8,
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
NOT_CONVERTED = [
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "model.embed_tokens",
    "lm_head",
]


def weight(name: str, shape: torch.Size) -> torch.Tensor:
    """Make the experts' biases large enough to be missed, and their activations near the clamps."""
    gain = 8 if name.endswith("_proj_bias") else 6 if name.endswith("gate_up_proj") else 1
    return gain * hashed_weight(name, shape)


def write_bf16(folder: Path) -> Path:
    return write_model(folder, "gpt_oss", weight=weight, **SETTINGS)


def to_mxfp4(stack: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Round [experts, inputs, outputs] by the rule of the OCP's specification."""
    blocks = stack.float().transpose(1, 2).unflatten(2, (-1, 32))
    exponents = blocks.abs().amax(-1, keepdim=True).log2().floor() - 2
    scaled = blocks / exponents.exp2()
    codes = (scaled.abs()[..., None] - E2M1).abs().argmin(-1) + 8 * scaled.signbit()
    packed = codes[..., 0::2] + 16 * codes[..., 1::2]
    return packed.to(torch.uint8).contiguous(), (exponents[..., 0] + 127).byte().contiguous()


def write_mxfp4(folder: Path, dense: Path) -> Path:
    tensors = read_tensors(dense)
    for name in [name for name, tensor in tensors.items() if tensor.dim() == 3]:
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = to_mxfp4(tensors.pop(name))
    config = read_config(dense)
    del config["dtype"]  # OpenAI's config names none
    config["quantization_config"] = {
        "quant_method": "mxfp4",
        "modules_to_not_convert": NOT_CONVERTED,
    }
    return write_checkpoint(folder, tensors, config)
