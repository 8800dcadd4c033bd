"""gpt-oss through the program: its MXFP4 experts in, and what transformers can load out."""

import json

import pytest
import torch
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import linearize_moe
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file
from transformers import AutoTokenizer, Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import gpt_oss
from harness import (
    assert_same_bits,
    copy_tokenizer,
    load_exactly,
    load_in_f32,
    read_config,
    read_tensors,
    write_checkpoint,
)
from test_families import QUICK, TOKENS, distance

CALIBRATION = ["--calibration-samples", 16]


@pytest.fixture(scope="module")
def bf16(tmp_path_factory):
    return gpt_oss.write_bf16(tmp_path_factory.mktemp("gpt_oss"))


@pytest.fixture(scope="module")
def mxfp4(bf16):
    return gpt_oss.write_mxfp4(bf16.parent / "mxfp4", bf16)


@pytest.fixture
def our_logits(llama_probe, tmp_path):
    def run(checkpoint):
        llama_probe("logits", checkpoint, windows=TOKENS, out=tmp_path / "logits")
        return load_file(tmp_path / "logits")["logits"].clone()

    return run


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor(TOKENS)).logits


def convert(requant, source, output, *flags):
    requant("convert", source, output, *flags, *QUICK)
    report = json.loads((output / "requant-report.json").read_text())
    assert report["passed"] and report["gradient_check"]["passed"]
    return report


def test_mxfp4_is_cast_and_run_as_transformers_decodes_it(requant, mxfp4, our_logits, tmp_path):
    want = read_tensors(mxfp4)
    for name in [name.removesuffix("_blocks") for name in want if name.endswith("_blocks")]:
        blocks, scales = want.pop(f"{name}_blocks"), want.pop(f"{name}_scales")
        want[name] = convert_moe_packed_tensors(blocks, scales)
    convert(requant, mxfp4, tmp_path / "cast", "--to", "bf16")
    assert_same_bits(read_tensors(tmp_path / "cast"), want)

    loaded = load_exactly(tmp_path / "cast")
    dequantized = load_exactly(mxfp4, quantization_config=Mxfp4Config(dequantize=True))
    assert_same_bits(loaded.state_dict(), dequantized.state_dict())
    assert distance(our_logits(mxfp4), logits_of(loaded.float())) < 1e-4


def test_mxfp4_is_judged_against_its_source(requant, bf16, mxfp4, tmp_path):
    assert requant("validate", bf16, mxfp4, *QUICK)["passed"]
    tensors = read_tensors(mxfp4)
    tensors["model.layers.1.mlp.experts.down_proj_scales"][2, 5, 1] += 1
    damaged = write_checkpoint(tmp_path / "damaged", tensors, read_config(mxfp4))
    refused = requant.run("validate", bf16, damaged, "--validate", "weights")
    assert refused.returncode != 0
    assert "layers.1.mlp.experts.2.down_proj.weight[5 " in refused.stdout + refused.stderr


@pytest.mark.parametrize("flags", [["nf4"], ["fp8"], ["int8"], ["awq", *CALIBRATION]], ids=str)
def test_attention_is_quantized_around_fused_experts(requant, mxfp4, our_logits, tmp_path, flags):
    output = tmp_path / "output"
    convert(requant, mxfp4, output, "--to", *flags, "--skip", "experts")
    assert logits_of(load_exactly(output).train()).isfinite().all()
    ours = our_logits(output)
    assert distance(logits_of(load_in_f32(output)), ours) < distance(ours, our_logits(mxfp4)) / 2


def test_packed_experts_are_tuned_and_cast_back(requant, mxfp4, our_logits, tmp_path):
    packed, cast = tmp_path / "packed", tmp_path / "cast"
    flags = ["--to", "awq", "--pack-experts", *CALIBRATION, "--tune", 8]
    assert convert(requant, mxfp4, packed, *flags)["not_loaded_by"] == ["transformers"]
    with pytest.raises(AssertionError, match="gate_up_proj"):
        load_exactly(packed)
    requant("convert", packed, cast, "--to", "bf16", "--validate", "weights")
    assert distance(logits_of(load_in_f32(cast)), our_logits(packed)) < 1e-4


@pytest.mark.parametrize("scheme", ["W4A16", "FP8_DYNAMIC"])
def test_llm_compressors_output(requant, bf16, our_logits, tmp_path, scheme):
    model, saved, cast = load_exactly(bf16), tmp_path / "saved", tmp_path / "cast"
    linearize_moe(model)
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    if scheme == "W4A16":
        weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        recipe = QuantizationModifier(config_groups=groups, ignore=["lm_head"])
    oneshot(model=model, processor=AutoTokenizer.from_pretrained(bf16), recipe=recipe)
    model.save_pretrained(saved, save_compressed=True)
    copy_tokenizer(saved)

    report = requant("validate", bf16, saved, *QUICK)
    assert report["passed"] and report["not_loaded_by"] == ["transformers", "vLLM"]
    with pytest.raises(AssertionError, match="gate_up_proj"):
        load_exactly(saved)
    requant("convert", saved, cast, "--to", "bf16", "--validate", "weights")
    assert distance(logits_of(load_in_f32(cast)), our_logits(saved)) < 1e-4
