"""Each family through the program to NF4, AWQ, FP8 and int8, and back into transformers."""

import functools
import json
import os
import random

import pytest
import torch
from safetensors.torch import load_file

from families import FAMILIES, MIXTURES, write_model
from harness import load_exactly, load_in_f32, read_tensors

TOKENS = [[(37 * i * i + 11 * i + 5) % 2048 for i in range(48)]]
# `make conformance-families` sets this. CI takes every family to AWQ, and some to other formats.
EVERY_PAIRING = bool(os.environ.get("EVERY_PAIRING"))
QUICK = ["--samples", 2, "--seq-len", 64]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Return a BF16 checkpoint of a family, with its experts stored apart or fused."""

    @functools.cache
    def build(family, fused=False):
        return write_model(tmp_path_factory.mktemp(family), family, fused=fused)

    return build


@pytest.fixture(scope="module")
def our_logits(llama_probe, tmp_path_factory):
    out = tmp_path_factory.mktemp("logits") / "logits"

    def run(checkpoint):
        llama_probe("logits", checkpoint, windows=TOKENS, out=out)
        return load_file(out)["logits"].clone()

    return run


def distance(got, want):
    """Return the median token's relative error: rounding may send a few to other experts."""
    return ((got.float() - want).norm(dim=-1) / want.norm(dim=-1)).median().item()


def convert(requant, source, output, target, *options):
    if target == "awq":
        options = (*options, "--calibration-samples", 16)
    requant("convert", source, output, "--to", target, *QUICK, *options)
    report = json.loads((output / "requant-report.json").read_text())
    assert report["passed"] and report["gradient_check"]["passed"] and report["tokens"] == 128
    return report


@torch.no_grad()
def assert_transformers_agrees(output, source, our_logits, share=1 / 4):
    """It must compute what we validated, which lies much nearer than the source does."""
    model, tokens = load_in_f32(output), torch.tensor(TOKENS)
    model(tokens)  # compressed-tensors decodes its weights in the first forward pass
    # We round decoded weights to BF16. Without that, a token can go to another expert here,
    # and change every token after it.
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module.weight.dtype == torch.float32:
            module.weight.copy_(module.weight.bfloat16())
    theirs, ours = model(tokens).logits, our_logits(output)
    assert distance(theirs, ours) < min(0.02, distance(ours, our_logits(source)) * share)


STREAMED = [
    *[(family, False, "nf4") for family in FAMILIES if family not in MIXTURES],
    *[(family, False, target) for family in FAMILIES for target in ("fp8", "int8")],
]
CONVERSIONS = [
    *[(family, False, "awq") for family in FAMILIES],
    *(STREAMED if EVERY_PAIRING else random.Random(0).sample(STREAMED, 12)),
    ("mixtral", True, "awq"),
    ("qwen3_moe", True, "fp8"),
]
SOME_MIXTURES = MIXTURES if EVERY_PAIRING else ["mixtral", "qwen3_moe", "deepseek_v3"]


@pytest.mark.parametrize(("family", "fused", "target"), CONVERSIONS)
def test_output_runs_in_transformers(requant, source, our_logits, tmp_path, family, fused, target):
    output = tmp_path / "output"
    report = convert(requant, source(family, fused), output, target)
    assert ("routing" in report) == (family in MIXTURES)
    experts = [t for name, t in read_tensors(output).items() if ".experts." in name]
    assert not any(t.dtype == torch.bfloat16 and t.shape[-1] >= 128 for t in experts)
    # We round decoded weights to BF16, as engines do, and that is not far below int8's own error.
    share = 2 / 3 if target == "int8" else 1 / 4
    assert_transformers_agrees(output, source(family, fused), our_logits, share)


@pytest.mark.parametrize("flags", [["awq"], ["nf4", "--calibration-samples", 16]], ids=str)
def test_tuned_norms_with_an_offset(requant, source, our_logits, tmp_path, flags):
    gemma, output = source("gemma3_text"), tmp_path / "output"
    report = convert(requant, gemma, output, *flags, "--tune", 24, "--fast")
    assert any(layer["tuning"]["kept_step"] > 0 for layer in report["calibration"]["layers"])
    assert_transformers_agrees(output, gemma, our_logits)


@pytest.mark.parametrize("family", SOME_MIXTURES)
def test_nf4_experts_are_refused_since_transformers_cannot_run_them(
    requant, source, tmp_path, family
):
    output = tmp_path / "output"
    refused = requant.run("convert", source(family), output, "--to", "nf4")
    assert refused.returncode == 1 and not output.exists()
    assert "AWQ" in refused.stderr and "--pack-experts" in refused.stderr

    convert(requant, source(family), output, "nf4", "--pack-experts")
    with pytest.raises((AssertionError, RuntimeError)):
        load_exactly(output)(torch.tensor(TOKENS))


@pytest.mark.parametrize("family", SOME_MIXTURES)
def test_nf4_around_dense_experts(requant, source, our_logits, tmp_path, family):
    convert(requant, source(family), tmp_path / "output", "nf4", "--skip", "experts")
    assert_transformers_agrees(tmp_path / "output", source(family), our_logits)


def test_folding_leaves_an_indexer_its_choice(requant, tmp_path):
    """requant never runs the indexer, so only transformers can show that it still fits its norm."""
    source = write_model(tmp_path, "deepseek_v32", index_topk=64)
    convert(requant, source, tmp_path / "output", "awq", "--awq-stages", "scales")
    hidden = torch.randn(8, 128, generator=torch.Generator().manual_seed(0))

    def indexer_inputs(folder):
        block = load_in_f32(folder).model.layers[0]
        indexer, normed = block.self_attn.indexer, block.input_layernorm(hidden)
        query = indexer.wq_b(block.self_attn.q_a_layernorm(hidden))
        return normed, torch.cat([indexer.wk(normed), indexer.weights_proj(normed), query], -1)

    (normed, want), (rescaled, got) = indexer_inputs(source), indexer_inputs(tmp_path / "output")
    assert distance(got, want) < 0.005 < distance(rescaled, normed)

    refused = requant.run("convert", source, tmp_path / "long", "--to", "nf4", "--skip", "experts")
    assert refused.returncode == 1 and "index_topk" in refused.stderr
