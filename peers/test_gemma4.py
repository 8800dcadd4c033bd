"""Gemma 4 as it is published, through the program and back into transformers."""

import pytest
import torch

from families import write_model
from harness import load_exactly, read_config, read_tensors, write_checkpoint
from test_families import EVERY_PAIRING, assert_transformers_agrees, convert, our_logits  # noqa: F401

TARGETS = ["nf4", "fp8", "int8", "awq"] if EVERY_PAIRING else ["awq"]
EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 128,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A small model whose last layers store keys that nothing reads, and a mixture."""
    folder = tmp_path_factory.mktemp("gemma4")
    resaved = write_model(folder / "resaved", "gemma4_text", tie_word_embeddings=True)
    weights = read_tensors(resaved)
    for layer in (2, 3):
        for module in ("k_proj", "v_proj", "k_norm"):
            name = f"model.layers.{{}}.self_attn.{module}.weight"
            weights[name.format(layer)] = torch.ones_like(weights[name.format(layer - 2)])
    return {
        "small": write_checkpoint(folder / "small", weights, read_config(resaved)),
        "mixture": write_model(folder / "mixture", "gemma4_text", **EXPERTS),
    }


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("source", ["small", "mixture"])
def test_output_runs_in_transformers(requant, sources, our_logits, tmp_path, source, target):  # noqa: F811
    output = tmp_path / "output"
    convert(requant, sources[source], output, target, *["--skip=experts"] * (source == "mixture"))
    share = 2 / 3 if target == "int8" else 1 / 4
    assert_transformers_agrees(output, sources[source], our_logits, share)


@pytest.mark.parametrize("target", TARGETS)
def test_packed_experts_are_refused_since_transformers_cannot_load_them(
    requant, sources, tmp_path, target
):
    output = tmp_path / "output"
    refused = requant.run("convert", sources["mixture"], output, "--to", target)
    assert refused.returncode == 1 and "--pack-experts" in refused.stderr

    report = convert(requant, sources["mixture"], output, target, "--pack-experts")
    assert "routing" in report
    with pytest.raises((AssertionError, RuntimeError)):
        load_exactly(output)
