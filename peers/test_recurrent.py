"""Qwen3.5 and Nemotron-H, in the forms in which they are published, and back into transformers."""

import pytest
import torch

from families import write_model
from harness import assert_same_bits, load_exactly, read_config, read_tensors, write_checkpoint
from test_families import assert_transformers_agrees, convert, our_logits  # noqa: F401
from test_int8 import assert_decoded_alike

NARROW = ("in_proj_a.", "in_proj_b.", "in_proj_ba.", "gate.", "conv1d.", "latent_proj.")
IN_F32 = ("A_log", "linear_attn.norm.weight")


def as_published(source, folder):
    """Add a layer for multi-token prediction, and keep some vectors in F32."""
    tensors = read_tensors(source)
    for name, tensor in list(tensors.items()):
        if name.endswith(IN_F32):
            tensors[name] = tensor.float()
        if ".layers.1." in name:
            tensors["mtp.layers.0." + name.split(".layers.1.")[1]] = tensor.clone()
    tensors["mtp.fc.weight"] = torch.ones(128, 256, dtype=torch.bfloat16)
    return write_checkpoint(folder, tensors, read_config(source))


def named(tensors, *parts):
    return {name: t for name, t in tensors.items() if any(part in name for part in parts)}


@pytest.mark.parametrize(
    ("family", "fused", "flags"),
    [
        ("qwen3_5_text", False, ["nf4", "--calibration-samples", 16, "--tune", 8]),
        ("qwen3_5_text", False, ["fp8", "--scales", "block"]),
        ("qwen3_5_moe_text", True, ["awq", "--tune", 8]),
        ("qwen3_next", True, ["int8"]),
        ("nemotron_h", False, ["awq", "--tune", 8]),
        ("nemotron_h", True, ["fp8"]),
        ("nemotron_h", False, ["nf4", "--skip", "experts"]),
    ],
    ids=str,
)
def test_published_form(requant, our_logits, tmp_path, family, fused, flags):  # noqa: F811
    source = as_published(write_model(tmp_path, family, fused, head_dim=64), tmp_path / "source")
    output = tmp_path / "output"
    convert(requant, source, output, *flags)
    before, after = read_tensors(source), read_tensors(output)
    assert named(after, *NARROW).keys() == named(before, *NARROW).keys()
    assert all(t.dtype == torch.bfloat16 for t in named(after, *NARROW).values() if t.dim() > 1)
    assert_same_bits(named(after, "mtp.fc"), named(before, "mtp.fc"))
    assert all(t.dtype in (torch.bfloat16, torch.float32) for t in named(after, "mtp.").values())
    if flags == ["int8"]:  # its error is too near that of BF16 for the usual comparison
        assert_decoded_alike(requant, output, load_exactly(output))
    else:
        assert_transformers_agrees(output, source, our_logits)
    assert requant("validate", source, output, "--validate", "weights")["passed"]


def test_projections_that_vllm_fuses_share_one_fate(requant, tmp_path):
    source, output = write_model(tmp_path, "qwen3_5_text"), tmp_path / "output"
    flags = "--to", "fp8", "--skip", "in_proj_z", "--validate", "weights"
    requant("convert", source, output, *flags)
    kept = "in_proj_qkv", "in_proj_z"
    assert_same_bits(named(read_tensors(output), *kept), named(read_tensors(source), *kept))
