"""On architectures that requant cannot run, NF4 loads or is refused with advice that works."""

import re
import shlex

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from harness import (
    assert_same_bits,
    copy_tokenizer,
    load_exactly,
    read_config,
    read_tensors,
    write_checkpoint,
)

SIZES = {
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
# What each needs before NF4 is written: nothing, flags that the refusal names, or another target.
NAMED_AS_LLAMA = ["gemma2", "phi3", "olmo2", "granite", "cohere"]
PARTLY_NAMED_AS_LLAMA = ["phi", "starcoder2"]
NAMED_OTHERWISE = ["gpt2", "gpt_neox"]


def write_random_model(folder, model_type):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    copy_tokenizer(folder)
    return folder


@torch.no_grad()
def assert_loads_as_nf4(source, output):
    """The loaded output must compute what the source does with the decoded weights in place."""
    dense, packed = load_exactly(source), load_exactly(output)
    layers = {name: m for name, m in packed.named_modules() if isinstance(m, Linear4bit)}
    assert layers
    for name, layer in layers.items():
        weight = dense.get_submodule(name).weight
        decoded = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        assert (decoded - weight).norm() < 0.12 * weight.norm(), name
        weight.copy_(decoded)
    tokens = torch.randint(2, SIZES["vocab_size"], (1, 32))
    got, want = packed(tokens).logits.float(), dense(tokens).logits.float()
    assert (got - want).norm() < 0.02 * want.norm()


def refusal(requant, source, output):
    refused = requant.run("convert", source, output, "--to", "nf4")
    assert refused.returncode == 1, refused.stderr
    assert not output.exists()
    return refused.stderr


@pytest.mark.parametrize("model_type", NAMED_AS_LLAMA)
def test_converts_and_says_that_only_weights_were_checked(requant, tmp_path, model_type):
    source, output = write_random_model(tmp_path / "source", model_type), tmp_path / "out"
    report = requant("convert", source, output, "--to", "nf4")
    assert report["kl_mean"] is None and model_type in report["forward_skipped"]
    assert_loads_as_nf4(source, output)


@pytest.mark.parametrize("model_type", PARTLY_NAMED_AS_LLAMA)
def test_the_flags_in_the_refusal_help(requant, tmp_path, model_type):
    source, output = write_random_model(tmp_path / "source", model_type), tmp_path / "out"
    flags = re.findall(r"--skip '[^']+'", refusal(requant, source, output))
    requant("convert", source, output, "--to", "nf4", *shlex.split(" ".join(flags)))
    assert_loads_as_nf4(source, output)


@pytest.mark.parametrize("model_type", NAMED_OTHERWISE)
def test_the_cast_in_the_refusal_works(requant, tmp_path, model_type):
    source, output = write_random_model(tmp_path / "source", model_type), tmp_path / "out"
    assert "--to bf16, f16 and f32" in refusal(requant, source, output)
    requant("convert", source, output, "--to", "f32")
    expected = load_exactly(source, dtype=torch.float32).state_dict()
    assert_same_bits(load_exactly(output).state_dict(), expected)


def test_bitsandbytes_transposes_conv1d(requant, tmp_path):
    source, packed = write_random_model(tmp_path / "source", "gpt2"), tmp_path / "nf4"
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = load_exactly(source, quantization_config=settings)
    model.save_pretrained(packed)
    copy_tokenizer(packed)
    requant("validate", source, packed)

    # The published GPT-2 has no prefix, and stores its causal masks.
    bare = {name.removeprefix("transformer."): w for name, w in read_tensors(source).items()}
    bare["h.0.attn.bias"] = torch.ones(1, 1, 8, 8).tril()
    requant("validate", write_checkpoint(tmp_path / "bare", bare, read_config(source)), packed)

    requant("convert", packed, tmp_path / "out", "--to", "bf16")
    dense = load_exactly(tmp_path / "out")
    layers = {name: m for name, m in model.named_modules() if isinstance(m, Linear4bit)}
    assert layers
    for name, layer in layers.items():
        decoded = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        torch.testing.assert_close(dense.get_submodule(name).weight, decoded.T, msg=name)
