"""FP8 and dense weights reach each float dtype with the same bits as in PyTorch."""

import math

import pytest
import torch
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer, convert_checkpoint
from transformers import FineGrainedFP8Config

from harness import (
    SAMPLE,
    assert_same_bits,
    copy_tokenizer,
    kl_on_passage,
    load_exactly,
    read_config,
    read_tensors,
    write_checkpoint,
)

TARGETS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
BLOCK = 128
# Whole blocks, edges short on either axis, a grid that divides the rows by chance, and one row.
BLOCKED_SHAPES = [(256, 384), (200, 333), (192, 256), (576, 130), (1, 129)]
PLAIN_SHAPES = [(96, 256), (37, 101)]


def finite_codes(dtype, shape):
    """Draw from every finite code alike, so that zeros, subnormals and the extremes all occur."""
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes[codes.view(dtype).float().isfinite()]
    return codes[torch.randint(len(codes), shape)].view(dtype)


def random_scales(shape):
    """The products span F16's subnormals to nearly its largest value."""
    return torch.exp2(-20 * torch.rand(shape))


def block_scales(rows, columns):
    scale = random_scales((math.ceil(rows / BLOCK), math.ceil(columns / BLOCK)))
    return scale, scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:rows, :columns]


def row_scales(rows, _columns):
    scale = random_scales((rows, 1))
    return scale, scale


def tensor_scale(_rows, _columns):
    scale = random_scales(())
    return scale, scale


FLAVOURS = {
    "block": (
        {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]},
        "weight_scale_inv",
        block_scales,
        BLOCKED_SHAPES,
    ),
    "row": ({"quant_method": "fbgemm_fp8"}, "weight_scale", row_scales, PLAIN_SHAPES),
    "tensor": ({"quant_method": "fp8"}, "weight_scale", tensor_scale, PLAIN_SHAPES),
}


def convert(requant, source, target):
    output = source.with_name(target)
    requant("convert", source, output, "--to", target, "--validate", "weights")
    return read_tensors(output)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("flavour", FLAVOURS)
def test_fp8_is_scaled_in_f32_and_rounded_once(requant, tmp_path, flavour, target):
    torch.manual_seed(0)
    quantization, scale_name, draw_scales, shapes = FLAVOURS[flavour]
    stored, expected = {}, {}
    for kind, dtype in {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}.items():
        for index, shape in enumerate(shapes):
            module, weight = f"{kind}.{index}", finite_codes(dtype, shape)
            scale, spread = draw_scales(*shape)
            stored |= {f"{module}.weight": weight, f"{module}.{scale_name}": scale}
            expected[f"{module}.weight"] = (weight.float() * spread).to(TARGETS[target])
    config = {"dtype": "bfloat16", "quantization_config": quantization}
    source = write_checkpoint(tmp_path / "source", stored, config)
    assert_same_bits(convert(requant, source, target), expected)


@pytest.mark.parametrize("target", TARGETS)
def test_every_16_bit_value_and_f32_ties_round_as_in_torch(requant, tmp_path, target):
    torch.manual_seed(0)
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    brain, half = patterns.view(torch.bfloat16), patterns.view(torch.float16)
    candidates = {
        "bf16": brain,
        "f16": half,
        "f32": torch.randint(-(2**31), 2**31, (100_000,)).int().view(torch.float32),
        "bf16_ties": (brain.float().view(torch.int32) | 0x8000).view(torch.float32),
        "f16_ties": (half.float().view(torch.int32) | 0x1000).view(torch.float32),
    }
    dtype = TARGETS[target]
    stored = {name: values[values.to(dtype).isfinite()] for name, values in candidates.items()}
    source = write_checkpoint(tmp_path / "source", stored, {"dtype": "float32"})
    expected = {name: values.to(dtype) for name, values in stored.items()}
    assert_same_bits(convert(requant, source, target), expected)


def test_bf16_output_holds_what_transformers_makes_of_the_fp8_source(bf16_sample):
    ours = load_exactly(bf16_sample)
    assert "quantization_config" not in read_config(bf16_sample)
    assert_same_bits(ours.state_dict(), load_exactly(SAMPLE).state_dict())


@pytest.mark.parametrize("target", ["f16", "f32"])
def test_sharded_output_loads_in_its_own_dtype(requant, bf16_sample, tmp_path, target):
    output = tmp_path / "out"
    flags = ["--max-shard-size", "3MB", "--validate", "weights"]
    requant("convert", SAMPLE, output, "--to", target, *flags)
    model = load_exactly(output)
    assert len(list(output.glob("*.safetensors"))) > 1
    assert model.dtype == TARGETS[target]
    assert kl_on_passage(load_exactly(bf16_sample), model) < 1e-3


def save_with_transformers(folder):
    model = load_exactly(SAMPLE, quantization_config=FineGrainedFP8Config(dequantize=True))
    # In the "original format" it would write FP8 again, under a config that no longer says so.
    model.save_pretrained(folder, save_original_format=False)
    copy_tokenizer(folder)


def save_with_compressed_tensors(folder):
    convert_checkpoint(SAMPLE, folder, FP8BlockDequantizer.from_pretrained(SAMPLE))


@pytest.mark.parametrize("save", [save_with_transformers, save_with_compressed_tensors])
def test_validate_passes_bf16_that_a_peer_wrote(requant, bf16_sample, tmp_path, save):
    save(tmp_path / "theirs")
    assert_same_bits(read_tensors(bf16_sample), read_tensors(tmp_path / "theirs"))
    report = requant("validate", SAMPLE, tmp_path / "theirs", "--samples", 1, "--seq-len", 128)
    assert report["passed"]
    assert report["kl_mean"] < 1e-6
