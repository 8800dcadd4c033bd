"""What the sweep of architectures leaves out: remote code, and Conv1D from bitsandbytes."""

import json
import re
import shlex

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from harness import (
    copy_tokenizer,
    load_exactly,
    read_config,
    read_tensors,
    write_checkpoint,
)
from loaded_models import TOKENS, assert_loads_whole, load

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


def write_random_model(folder, model_type):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    copy_tokenizer(folder)
    return folder


def test_remote_code_converts_with_the_flags_in_the_refusal(requant, tmp_path):
    known, output = write_random_model(tmp_path / "known", "starcoder2"), tmp_path / "out"
    config = read_config(known) | {"model_type": "remote"}
    source = write_checkpoint(tmp_path / "source", read_tensors(known), config)
    refused = requant.run("convert", source, output, "--to", "nf4")
    assert refused.returncode == 1 and not output.exists(), refused.stderr
    flags = shlex.split(" ".join(re.findall(r"--skip '[^']+'", refused.stderr)))
    report = requant("convert", source, output, "--to", "nf4", *flags)
    assert report["kl_mean"] is None and "remote" in report["forward_skipped"]
    # Starcoder2's code stands in for the model's own.
    (output / "config.json").write_text(
        json.dumps(read_config(output) | {"model_type": "starcoder2"})
    )
    assert_loads_whole(*load(AutoModelForCausalLM, known), output, {"input_ids": TOKENS})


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
