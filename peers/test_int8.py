"""Our int8 in transformers' hands and against llm-compressor's rounding, and its int8 in ours."""

import pytest
import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoConfig, AutoModelForCausalLM

from harness import assert_same_bits, copy_tokenizer, kl_on_passage, load_exactly, read_tensors

SIZES = {"vocab_size": 2048, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
BRIEFLY = ["--samples", 1, "--seq-len", 32]


def write_source(folder, family="llama", dtype=torch.bfloat16, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | HEADS | settings, initializer_range=0.05)
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    copy_tokenizer(folder)
    return folder


def compress(source, folder, **strategy):
    weights = {"num_bits": 8, "type": "int", "symmetric": True, **strategy}
    groups = {"a": {"targets": ["Linear"], "weights": weights}}
    model = load_exactly(source)
    oneshot(model=model, recipe=QuantizationModifier(config_groups=groups, ignore=["lm_head"]))
    model.save_pretrained(folder, save_compressed=True)
    copy_tokenizer(folder)
    return folder


def assert_decoded_alike(requant, folder, loaded):
    """Our cast of a folder holds the weights that transformers decoded from it."""
    dense = folder.with_name("dense")
    requant("convert", folder, dense, "--to", "bf16", "--validate", "weights")
    loaded(torch.tensor([[0]]))  # the first forward pass unpacks compressed weights
    ours, theirs = load_exactly(dense).state_dict(), loaded.state_dict()
    assert_same_bits(ours, {name: theirs[name] for name in ours})


@pytest.mark.parametrize(
    ("family", "settings", "flags"),
    [("llama", {}, []), ("qwen2", {}, ["--skip", "*.k_proj"]), ("qwen3_moe", EXPERTS, [])],
    ids=["dense", "skip", "experts"],
)
def test_transformers_loads_what_we_meant(requant, tmp_path, family, settings, flags):
    source, output = write_source(tmp_path / "source", family, **settings), tmp_path / "int8"
    requant("convert", source, output, "--to", "int8", *flags, *BRIEFLY)
    loaded = load_exactly(output)
    assert 0 < kl_on_passage(load_exactly(source), loaded) < 0.002
    assert_decoded_alike(requant, output, loaded)


def codes_of(tensors, module):
    return tensors[module + ".weight_packed"].view(torch.uint8).double() - 128


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_rounding_against_llm_compressor(requant, tmp_path, dtype):
    source = write_source(tmp_path / "source", dtype=dtype)
    requant("convert", source, tmp_path / "ours", "--to", "int8", "--validate", "weights")
    ours = read_tensors(tmp_path / "ours")
    theirs = read_tensors(compress(source, tmp_path / "theirs", strategy="channel"))
    if dtype != torch.float32:
        # It rounds each quotient to the model's dtype first, which can pick the farther code.
        for name, weight in read_tensors(source).items():
            if name.endswith("_proj.weight"):
                module = name.removesuffix(".weight")
                exact = weight.double() / theirs[module + ".weight_scale"].double()
                our_codes, their_codes = codes_of(ours, module), codes_of(theirs, module)
                assert (our_codes - their_codes).abs().max() <= 1
                assert ((our_codes - exact).abs() <= (their_codes - exact).abs()).all()
                theirs[name + "_packed"] = ours[name + "_packed"]
    assert_same_bits(ours, theirs)


@pytest.mark.parametrize(
    "strategy",
    [{"strategy": "channel"}, {"strategy": "group", "group_size": 128}],
    ids=["channel", "group"],
)
def test_llm_compressor_as_a_source_and_a_candidate(requant, tmp_path, strategy):
    source = write_source(tmp_path / "source")
    folder = compress(source, tmp_path / "int8", **strategy)
    assert_decoded_alike(requant, folder, load_exactly(folder))
    report = requant("validate", source, folder, *BRIEFLY)
    assert report["passed"]
    assert "held to no bound" not in " ".join(report["notes"])
