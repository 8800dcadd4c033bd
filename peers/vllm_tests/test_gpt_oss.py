"""The outputs of gpt-oss, whose tensors vLLM loads by rules of its own."""

import re

import pytest
import torch

import gpt_oss
from harness import load_in_f32, read_tensors
from vllm_tests import engine, kernels, parameters
from vllm_tests.outputs import AWQ, Case, disagreement

DENSE_EXPERTS = ["--skip", "experts"]
CONVERSIONS = {
    "bf16": ["--to", "bf16"],
    "awq": [*AWQ, "--pack-experts"],
    "awq-scattered": [*AWQ, "--pack-experts", "--skip=layers.1.mlp", "--skip=layers.0.*.k_proj"],
    "awq-attention": [*AWQ, *DENSE_EXPERTS],
    "gemm-attention": [*AWQ, "--layout", "gemm", *DENSE_EXPERTS],
    "channel-attention": ["--to", "fp8", *DENSE_EXPERTS],
}
FALLBACKS = kernels.MISSING & {"int4 linear"} | {"int4 experts"}
RENAMINGS = {
    ".self_attn.": ".attn.",
    ".embed_tokens.": ".embedding.",
    ".w13_": ".gate_proj.",
    ".w2_": ".down_proj.",
    ".gate_up_proj.": ".gate_proj.",
}


def as_other_mixtures(folder):
    """Return a checkpoint's tensors as find_faults knows them. gate_proj stands for gate and up."""
    tensors = {}
    for name, tensor in read_tensors(folder).items():
        for stored, usual in RENAMINGS.items():
            name = name.replace(stored, usual)
        if fused := re.fullmatch(r"(.*\.experts)\.(gate|down)(?:_up)?_proj(_bias)?", name):
            leaf = "bias" if fused[3] else "weight"
            for expert, part in enumerate(tensor):
                tensors[f"{fused[1]}.{expert}.{fused[2]}_proj.{leaf}"] = part.t()
        else:
            tensors[name] = tensor
    return tensors


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt_oss")
    return gpt_oss.write_mxfp4(folder / "mxfp4", gpt_oss.write_bf16(folder))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.quick] * (n == "awq")) for n in CONVERSIONS]
)
def test_output_gives_the_perplexity_of_transformers(outputs, mxfp4, monkeypatch, name):
    output = outputs.convert(mxfp4, f"gpt_oss-{name}", CONVERSIONS[name])
    monkeypatch.setattr(parameters, "read_tensors", as_other_mixtures)
    run = engine.run(output, FALLBACKS)
    # vLLM neither loads the experts' shapes nor reads them.
    assert [fault for fault in run.faults if not re.search("experts.*weight_shape", fault)] == []

    cast = outputs.convert(output, f"gpt_oss-{name}-as-f32", ["--to", "f32"])
    ids = torch.tensor(run.tokens)
    with torch.no_grad():
        logits = load_in_f32(cast)(ids[None]).logits[0]
    reference = logits[:-1].log_softmax(-1).gather(1, ids[1:, None]).flatten()
    assert disagreement(Case("mixtral", name.split("-")[0]), run.logprobs, reference) == []


def test_nf4_fails_as_the_plan_warns(outputs, mxfp4):
    flags = ["--to", "nf4", *DENSE_EXPERTS]
    assert any("vLLM cannot load" in n for n in outputs.requant("plan", mxfp4, *flags)["notes"])
    with pytest.raises(RuntimeError):
        engine.load(outputs.convert(mxfp4, "gpt_oss-nf4", flags), ["NF4 experts"])
