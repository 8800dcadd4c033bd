"""Stored formats of a linear weight, for synthetic checkpoints.

The benchmarks time decoding, so the int4 formats hold random codes instead of the weight's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from bitsandbytes.functional import quantize_4bit

from harness import Tensors

E4M3_LARGEST = 448
GROUP = 128


@dataclass(frozen=True)
class Encoding:
    """`encode` returns a module's tensors by their last name; `config` is quantization_config."""

    name: str
    encode: Callable[[torch.Tensor], Tensors]
    config: dict[str, Any] | None = None

    def describe(self, model_config: dict[str, Any]) -> dict[str, Any]:
        """Return the config of a model whose weights are stored this way."""
        return model_config | {"quantization_config": self.config} if self.config else model_config


def fp8(
    scale_name: str,
    block: tuple[int | None, int | None],
    scale_dtype: torch.dtype = torch.float32,
) -> Callable[[torch.Tensor], Tensors]:
    """None spans an axis. One-byte scales are powers of two, stored as their biased exponents."""

    def encode(weight: torch.Tensor) -> Tensors:
        rows, columns = block[0] or weight.shape[0], block[1] or weight.shape[1]
        padding = 0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows
        padded = torch.nn.functional.pad(weight.float(), padding)
        blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        scale = blocks.abs().amax((1, 3), keepdim=True) / E4M3_LARGEST
        if scale_dtype.itemsize == 1:
            scale = scale.log2().ceil().exp2()
            stored = scale.to(torch.float8_e8m0fnu).view(scale_dtype)
        else:
            stored = scale.to(scale_dtype)
        codes = (blocks / scale).to(torch.float8_e4m3fn).reshape(padded.shape)
        codes = codes[: weight.shape[0], : weight.shape[1]].contiguous()
        grid = stored.squeeze() if block == (None, None) else stored[:, 0, :, 0]
        return {"weight": codes, scale_name: grid}

    return encode


def nf4(weight: torch.Tensor) -> Tensors:
    codes, state = quantize_4bit(weight, blocksize=64, quant_type="nf4", compress_statistics=True)
    return {"weight": codes} | {f"weight.{k}": v for k, v in state.as_dict(packed=True).items()}


def nibbles(*shape: int) -> torch.Tensor:
    """Fill each nibble at random, short of 15, which GPTQ's zero points cannot hold."""
    return torch.randint(0, 2**31, shape, dtype=torch.int32) & ~0x11111111


def steps(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return ((1 + torch.rand(shape)) / 256).to(dtype)


def awq_gemm(weight: torch.Tensor) -> Tensors:
    outputs, inputs = weight.shape
    return {
        "qweight": nibbles(inputs, outputs // 8),
        "qzeros": nibbles(inputs // GROUP, outputs // 8),
        "scales": steps(torch.float16, inputs // GROUP, outputs),
    }


def gptq(weight: torch.Tensor) -> Tensors:
    outputs, inputs = weight.shape
    groups = torch.arange(inputs, dtype=torch.int32) // GROUP
    return awq_gemm(weight) | {"qweight": nibbles(inputs // 8, outputs), "g_idx": groups}


def gptq_reordered(weight: torch.Tensor) -> Tensors:
    tensors = gptq(weight)
    return tensors | {"g_idx": tensors["g_idx"][torch.randperm(weight.shape[1])]}


def pack_quantized(weight: torch.Tensor) -> Tensors:
    outputs, inputs = weight.shape
    return {
        "weight_packed": nibbles(outputs, inputs // 8),
        "weight_zero_point": nibbles(outputs // 8, inputs // GROUP),
        "weight_scale": steps(torch.bfloat16, outputs, inputs // GROUP),
        "weight_shape": torch.tensor(weight.shape),
    }


def compressed_tensors(layout: str, **weights: object) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"linears": {"targets": ["Linear"], "weights": weights}},
    }


BLOCK_CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
GPTQ_CONFIG = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False}

BF16 = Encoding("BF16", lambda weight: {"weight": weight})
BLOCK_FP8 = Encoding("block FP8", fp8("weight_scale_inv", (128, 128)), BLOCK_CONFIG)
QUANTIZED = [
    BLOCK_FP8,
    Encoding(
        "block FP8 with E8M0 scales",
        fp8("weight_scale_inv", (128, 128), torch.float8_e8m0fnu),
        BLOCK_CONFIG | {"scale_fmt": "ue8m0"},
    ),
    Encoding("MXFP8", fp8("weight_scale_inv", (1, 32), torch.uint8), {"quant_method": "mxfp8"}),
    Encoding("fbgemm FP8", fp8("weight_scale", (1, None)), {"quant_method": "fbgemm_fp8"}),
    Encoding(
        "compressed-tensors FP8",
        fp8("weight_scale", (1, None), torch.bfloat16),
        compressed_tensors(
            "float-quantized", num_bits=8, type="float", symmetric=True, strategy="channel"
        ),
    ),
    Encoding(
        "ModelOpt FP8",
        fp8("weight_scale", (None, None)),
        {"quant_method": "modelopt", "quant_algo": "FP8"},
    ),
    Encoding(
        "NF4",
        nf4,
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    ),
    Encoding(
        "AWQ GEMM",
        awq_gemm,
        {
            "quant_method": "awq",
            "bits": 4,
            "group_size": GROUP,
            "zero_point": True,
            "version": "gemm",
        },
    ),
    Encoding(
        "compressed-tensors int4",
        pack_quantized,
        compressed_tensors(
            "pack-quantized",
            num_bits=4,
            type="int",
            symmetric=False,
            strategy="group",
            group_size=GROUP,
        ),
    ),
    Encoding("GPTQ", gptq, GPTQ_CONFIG | {"desc_act": False}),
    Encoding("GPTQ in activation order", gptq_reordered, GPTQ_CONFIG | {"desc_act": True}),
]
