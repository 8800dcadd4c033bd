"""Which kernels vLLM has for this CPU, and PyTorch fallbacks for the others.

A fallback replaces only the matrix product. vLLM still parses the config, matches the skip list,
creates and loads the parameters, routes the tokens and runs the rest of the model.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from vllm import _custom_ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
    Fp8BlockScaledMMLinearKernel,
)
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.activation import SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts import int4_emulation_moe
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types

FP8_BLOCK = 128
AVX512 = torch.cpu._is_avx512_supported()
AMX = torch.cpu._is_amx_tile_supported()

# Unquantized layers, and linear layers in channel FP8 or NF4, run on any x86 CPU with AVX2.
# test_kernels.py checks that vLLM does fail without each kernel that is listed as absent.
HAS_KERNEL = {
    "int4 linear": AVX512,
    "int4 experts": AMX,
    "asymmetric int4 experts": False,
    "int8 linear": False,
    "block FP8 linear": AMX,
    "block FP8 experts": AMX,
    "channel FP8 experts": False,
    "NF4 experts": False,
}
MISSING = frozenset(kernel for kernel, present in HAS_KERNEL.items() if not present)


def unpack_int4(words: torch.Tensor) -> torch.Tensor:
    """Split each int32 of the last axis into eight codes, lowest bits first."""
    return ((words.unsqueeze(-1) >> torch.arange(0, 32, 4)) & 15).flatten(-2)


def int4_linear(
    input: torch.Tensor,
    q_weight: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    bias: torch.Tensor | None,
    **_: Any,
) -> torch.Tensor:
    """Compute cpu_gemm_wna16, whose codes vLLM has repacked to [outputs / 16, inputs, 16]."""
    groups, outputs = scales.shape
    codes = unpack_int4(q_weight).view(outputs // 16, -1, 16).transpose(0, 1)
    zero_points = 8 if zeros is None else unpack_int4(zeros).unsqueeze(1)
    weight = (codes.reshape(groups, -1, outputs) - zero_points) * scales.float().unsqueeze(1)
    product = input.float() @ weight.flatten(0, 1)
    return (product if bias is None else product + bias).to(input.dtype)


class Int8Linear(MPLinearKernel):
    """Runs the weight type that vLLM gives to Marlin on a GPU: bytes that are offset by 128."""

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, c: Any) -> tuple[bool, str]:
        return c.weight_type == scalar_types.uint8b128, "not int8"

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """Keep the weights as they were loaded."""

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        codes = layer.weight_packed.data.view(torch.uint8).float() - 128
        product = x.float() @ (codes * layer.weight_scale.data).T
        return (product if bias is None else product + bias).to(x.dtype)


def dequantize_blocks(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    expanded = scales.repeat_interleave(FP8_BLOCK, -2).repeat_interleave(FP8_BLOCK, -1)
    return weight.float() * expanded[..., : weight.shape[-2], : weight.shape[-1]]


class BlockFP8Linear(Fp8BlockScaledMMLinearKernel):
    """Like the AMX kernel, it leaves the activations unquantized."""

    apply_input_quant = False

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    def apply_block_scaled_mm(
        self, A: torch.Tensor, B: torch.Tensor, As: torch.Tensor, Bs: torch.Tensor
    ) -> torch.Tensor:
        return A.float() @ dequantize_blocks(B, Bs).T


def activate(both: torch.Tensor, activation: MoEActivation) -> torch.Tensor:
    """Join gate and up, which are halves except under gpt-oss's activation."""
    if activation == MoEActivation.SWIGLUOAI:
        return SwigluOAIAndMul.forward_native(SimpleNamespace(alpha=1.702, limit=7.0), both)
    gate, up = both.chunk(2, -1)
    if activation == MoEActivation.GELU_TANH:
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    return torch.nn.functional.silu(gate) * up


def run_experts(
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    activation: MoEActivation = MoEActivation.SILU,
    w1_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    **_: Any,
) -> torch.Tensor:
    """Compute vLLM's fused_experts: w1 holds each expert's gate and up rows."""
    output = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert, (gate_up, down) in enumerate(zip(w1.float(), w2.float(), strict=True)):
        tokens, choice = torch.where(topk_ids == expert)
        both = hidden_states[tokens].float() @ gate_up.T
        both += 0 if w1_bias is None else w1_bias[expert]
        result = activate(both, activation) @ down.T
        result += 0 if w2_bias is None else w2_bias[expert]
        output.index_add_(0, tokens, result * topk_weights[tokens, choice, None])
    return output.to(hidden_states.dtype)


class TorchExperts(CPUUnquantizedExperts):
    """Runs FP8 experts, and int4 ones that vLLM's emulation back end has dequantized."""

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return True

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """Keep the weights as they were loaded; the base class would pack them for its kernel."""

    def apply(self, output: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, **rest: Any) -> None:
        is_fp8 = w1.dtype == torch.float8_e4m3fn
        if is_fp8 and self.block_shape:
            w1, w2 = dequantize_blocks(w1, self.w1_scale), dequantize_blocks(w2, self.w2_scale)
        elif is_fp8:
            w1, w2 = w1.float() * self.w1_scale, w2.float() * self.w2_scale
        output.copy_(run_experts(w1=w1, w2=w2, w1_bias=self.w1_bias, w2_bias=self.w2_bias, **rest))


def replace_int4_linear(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(_custom_ops, "cpu_gemm_wna16", int4_linear)


def replace_int4_experts(patch: pytest.MonkeyPatch) -> None:
    emulation = int_wna16.WNA16MoEBackend.EMULATION
    patch.setattr(int_wna16, "_get_priority_backends", lambda: [emulation])
    patch.setattr(int4_emulation_moe, "Int4EmulationTritonExperts", TorchExperts)


def replace_int8_linear(patch: pytest.MonkeyPatch) -> None:
    own = linear._POSSIBLE_KERNELS[PlatformEnum.CPU]
    patch.setitem(linear._POSSIBLE_KERNELS, PlatformEnum.CPU, [*own, Int8Linear])


def replace_block_fp8_linear(patch: pytest.MonkeyPatch) -> None:
    patch.setitem(linear._POSSIBLE_FP8_BLOCK_KERNELS, PlatformEnum.CPU, [BlockFP8Linear])


def replace_fp8_experts(patch: pytest.MonkeyPatch) -> None:
    """Take the place of the Triton back end, for which vLLM repacks no weight."""

    def kernels_of(backend: Any) -> list[type]:
        return [TorchExperts] if backend == fp8.Fp8MoeBackend.TRITON else []

    patch.setattr(fp8, "backend_to_kernel_cls", kernels_of)


def replace_nf4_experts(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(fused_moe, "fused_experts", run_experts, raising=False)


FALLBACKS: dict[str, Callable[[pytest.MonkeyPatch], None]] = {
    "int4 linear": replace_int4_linear,
    "int4 experts": replace_int4_experts,
    "asymmetric int4 experts": replace_int4_experts,
    "int8 linear": replace_int8_linear,
    "block FP8 linear": replace_block_fp8_linear,
    "block FP8 experts": replace_fp8_experts,
    "channel FP8 experts": replace_fp8_experts,
    "NF4 experts": replace_nf4_experts,
}
