"""vLLM must load each output as it is stored, and compute what transformers does."""

import pytest
from transformers import AutoTokenizer

from harness import read_config
from vllm_tests import engine, parameters
from vllm_tests.outputs import QUANTIZED, Case, disagreement

MIXTURES = ["mixtral", "qwen3_moe", "deepseek_v3"]
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", *MIXTURES]
# These share their layers' layout with one of those, so two formats are enough.
RELATIVES = ["gemma2", "granite", "ministral3", "phi3", "glm4_moe", "glm4_moe_lite", "minimax_m2"]
QUICK = [
    Case("sample", "bf16"),
    Case("sample", "awq"),
    Case("sample", "mixed"),
    Case("qwen3", "f16"),
    Case("llama", "gemm", scattered=True),
    Case("llama", "nf4", scattered=True),
    Case("qwen2", "awq", scattered=True),
    Case("qwen2", "channel", scattered=True),
    Case("qwen3", "block", scattered=True),
    Case("mixtral", "block", scattered=True, dense_experts=True),
    Case("mixtral", "gemm"),
    Case("qwen3_moe", "awq"),
    Case("qwen3_moe", "nf4", scattered=True),
    Case("deepseek_v3", "channel", scattered=True, dense_experts=True),
]
CASES = [
    *[Case(name, layout) for name in ["sample", *FAMILIES] for layout in ["bf16", "f16"]],
    *[Case(name, layout) for name in ["sample", *MIXTURES] for layout in QUANTIZED],
    *[
        Case(name, layout, scattered=True, dense_experts=name in MIXTURES and layout != "nf4")
        for name in FAMILIES
        for layout in QUANTIZED
    ],
    *[Case(name, layout, scattered=True) for name in RELATIVES for layout in ["awq", "channel"]],
    *[Case("deepseek_no_q_lora", layout, scattered=True) for layout in QUANTIZED],
    *[Case("phi3", layout, scattered=True) for layout in ["block", "nf4"]],
    *[Case("qwen2_moe", layout, scattered=True) for layout in ["channel", "block"]],
    Case("sample", "f32"),
    Case("sample", "awq", options=("--group-size=32",)),
    Case("sample", "gemm", options=("--group-size=64",)),
    Case("sample", "nf4", options=("--double-quant=false",)),
    Case("sample", "nf4", options=("--calibrated", "--calibration-samples=4", "--seq-len=64")),
    *[Case(name, "int8") for name in ["sample", "qwen2"]],
    *[Case(name, "mixed") for name in ["qwen2", "phi3", *MIXTURES]],
    Case("sample", "repacked"),
    Case("qwen3_moe", "repacked"),
    Case("fused_mixtral", "awq"),
    Case("fused_mixtral", "block", dense_experts=True),
]


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=pytest.mark.quick) for case in QUICK]
    + [case for case in CASES if case not in QUICK],
    ids=str,
)
def test_output_gives_the_perplexity_of_transformers(outputs, case):
    run = engine.run(outputs.output(case), case.fallbacks)
    assert run.faults == []
    if case.layout == "mixed":
        assert len(read_config(outputs.output(case))["quantization_config"]["config_groups"]) > 1
    assert run.tokens == AutoTokenizer.from_pretrained(outputs.source(case)).encode(engine.TEXT)
    assert disagreement(case, run.logprobs, outputs.reference(case, run.tokens)) == []


@pytest.mark.parametrize("layout", QUANTIZED)
def test_a_layer_for_multi_token_prediction_does_not_disturb_loading(outputs, layout):
    case = Case("deepseek_mtp", layout)
    output = outputs.output(case)
    assert parameters.find_faults(engine.load(output, case.fallbacks), output) == []


def test_nf4_with_dense_experts_fails_as_the_plan_warns(outputs):
    case = Case("qwen3_moe", "nf4", options=("--skip=experts",))
    plan = outputs.requant("plan", outputs.source(case), *case.flags)
    assert any("vLLM cannot load" in note for note in plan["notes"])

    output = outputs.output(case)
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        engine.load(output, case.fallbacks)
