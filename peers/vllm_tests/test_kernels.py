"""A fallback may stand in only where vLLM has no kernel for this CPU."""

import pytest
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsInt4

from vllm_tests import engine, kernels, parameters
from vllm_tests.outputs import Case

# A case that needs each kernel, and how vLLM fails without it.
FAILURES = {
    "int4 linear": (Case("sample", "awq"), "no attribute 'cpu_gemm_wna16'"),
    "int4 experts": (Case("qwen3_moe", "awq"), "No WNA16 MoE backend"),
    "asymmetric int4 experts": (Case("qwen3_moe", "repacked"), "No WNA16 MoE backend"),
    "int8 linear": (Case("sample", "int8"), "Unsupported quant type uint8b128"),
    "block FP8 linear": (Case("sample", "block"), "requires AMX tile support"),
    "block FP8 experts": (Case("qwen3_moe", "block"), "Unsupported FP8 MoE backend: NONE"),
    "channel FP8 experts": (Case("qwen3_moe", "channel"), "Unsupported FP8 MoE backend: NONE"),
    "NF4 experts": (Case("qwen3_moe", "nf4"), "lack of triton"),
}


@pytest.mark.parametrize("kernel", sorted(kernels.MISSING))
def test_vllm_fails_without_the_fallback(outputs, kernel):
    case, message = FAILURES[kernel]
    output = outputs.output(case)
    with pytest.raises((AttributeError, NotImplementedError, ValueError), match=message):
        engine.run(output, case.fallbacks - {kernel})


@pytest.mark.parametrize("layout", [pytest.param("awq", marks=pytest.mark.quick), "gemm"])
def test_int4_experts_lack_nothing_but_amx(outputs, monkeypatch, layout):
    """With only its test for AMX changed, vLLM's CPU back end refuses or accepts our experts."""
    output = outputs.output(Case("qwen3_moe", layout))
    monkeypatch.setattr(CPUExpertsInt4, "_supports_current_device", lambda: False)
    with pytest.raises(NotImplementedError, match="No WNA16 MoE backend"):
        engine.load(output, fallbacks=[])

    monkeypatch.setattr(CPUExpertsInt4, "_supports_current_device", lambda: True)
    model = engine.load(output, fallbacks=[])
    assert (
        model.model.layers[1].mlp.experts.routed_experts.quant_method.experts_cls is CPUExpertsInt4
    )
    assert parameters.find_faults(model, output) == []


def test_the_amx_kernel_takes_only_symmetric_experts_in_groups_of_64_or_more(outputs, monkeypatch):
    monkeypatch.setattr(CPUExpertsInt4, "_supports_current_device", lambda: True)
    output = outputs.output(Case("qwen3_moe", "awq", options=("--group-size=64",)))
    assert parameters.find_faults(engine.load(output, fallbacks=[]), output) == []

    small_groups = Case("qwen3_moe", "awq", options=("--group-size=32",))
    for case in (small_groups, Case("qwen3_moe", "repacked")):
        with pytest.raises(NotImplementedError, match="No WNA16 MoE backend"):
            engine.load(outputs.output(case), fallbacks=[])
