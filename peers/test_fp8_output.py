"""Our FP8 in transformers' hands, and against its own quantizer."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from harness import (
    assert_same_bits,
    copy_tokenizer,
    kl_on_passage,
    load_exactly,
    read_config,
    read_tensors,
)

SIZES = {"vocab_size": 2048, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
# Each case: the model's type and settings, requant's flags, and the format that should result.
CASES = {
    "block": ("llama", {}, [], "fp8"),
    "block-skip": ("qwen2", {}, ["--skip", "*.k_proj"], "fp8"),
    "block-experts": ("qwen3_moe", EXPERTS, [], "fp8"),
    "channel": ("llama", {}, ["--scales", "channel", "--skip", "*.o_proj"], "compressed-tensors"),
    "ragged": ("llama", {"intermediate_size": 192}, [], "compressed-tensors"),
    "ragged-experts": (
        "qwen3_moe",
        EXPERTS | {"moe_intermediate_size": 96},
        [],
        "compressed-tensors",
    ),
}


def convert(requant, folder, family, settings, flags):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | HEADS | settings, initializer_range=0.05)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.model.layers[0].self_attn.k_proj.weight.data.zero_()  # a block and rows of zeros
    model.save_pretrained(folder / "source")
    copy_tokenizer(folder / "source")
    arguments = [folder / "source", folder / "fp8", "--to", "fp8", *flags]
    requant("convert", *arguments, "--samples", 1, "--seq-len", 32)
    return folder / "source", folder / "fp8"


@pytest.mark.parametrize(("family", "settings", "flags", "method"), CASES.values(), ids=CASES)
def test_transformers_loads_what_we_meant(requant, tmp_path, family, settings, flags, method):
    source, output = convert(requant, tmp_path, family, settings, flags)
    assert read_config(output)["quantization_config"]["quant_method"] == method
    dtypes = {t.dtype for n, t in read_tensors(output).items() if n.endswith("up_proj.weight")}
    assert dtypes == {torch.float8_e4m3fn}

    loaded = load_exactly(output)
    assert 0 < kl_on_passage(load_exactly(source), loaded) < 0.01
    requant("convert", output, tmp_path / "dense", "--to", "bf16", "--validate", "weights")
    ours, theirs = load_exactly(tmp_path / "dense").state_dict(), loaded.state_dict()
    assert_same_bits(ours, {name: theirs[name] for name in ours})


def test_blocks_equal_those_of_transformers(requant, tmp_path):
    source, output = convert(requant, tmp_path, "llama", {}, [])
    expected = read_tensors(source)
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config()))
    expected |= quantize.convert({n: t for n, t in expected.items() if "_proj." in n})
    assert_same_bits(read_tensors(output), expected)
