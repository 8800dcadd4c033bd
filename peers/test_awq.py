"""Both AWQ layouts, decoded by the peers' own code, hold the weights that we think they do."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from harness import (
    ROOT,
    SAMPLE,
    assert_same_bits,
    kl_divergence,
    kl_on_passage,
    load_exactly,
    read_config,
    read_tensors,
    write_checkpoint,
)

QUICK = ["--calibration-samples", 8, "--samples", 1, "--seq-len", 128]
SKIPS = ["--skip", "layers.1.mlp", "--skip", "layers.2.self_attn.k_proj"]
CASES = {
    "default": [],
    "groups of 64 in shards": ["--group-size", 64, "--max-shard-size", "1MB"],
    "skips": SKIPS,
}
LINEARS, SKIPPED_LINEARS = 28, 6
MAX_KL = 0.02


def convert(requant, folder, layout, flags):
    """Return the sample as an AWQ folder, and a folder of its weights as we decode them."""
    packed, dense = folder / "awq", folder / "f32"
    requant("convert", SAMPLE, packed, "--to", "awq", "--layout", layout, *QUICK, *flags)
    requant("convert", packed, dense, "--to", "f32", "--validate", "weights")
    return packed, dense


def packed_modules(tensors, suffix, flags):
    modules = [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]
    assert len(modules) == LINEARS - (SKIPPED_LINEARS if flags == SKIPS else 0)
    return modules


@pytest.mark.parametrize("flags", CASES.values(), ids=CASES)
def test_compressed_tensors_layout_in_transformers(requant, bf16_sample, tmp_path, flags):
    packed, dense = convert(requant, tmp_path, "compressed-tensors", flags)
    packed_modules(read_tensors(packed), ".weight_packed", flags)
    assert 1e-5 < kl_on_passage(load_exactly(bf16_sample), load_exactly(packed)) < MAX_KL

    exact = load_exactly(packed, dtype=torch.float32)
    exact(torch.tensor([[0]]))  # the first forward pass unpacks the weights
    ours, theirs = read_tensors(dense), exact.state_dict()
    assert_same_bits(ours, {name: theirs[name] for name in ours})


@pytest.fixture(scope="module")
def dequantize_gemm():
    """AutoAWQ's decoder. The package around it no longer imports beside transformers."""
    utilities = Path(sys.prefix) / "autoawq" / "awq" / "utils" / "packing_utils.py"
    return runpy.run_path(str(utilities))["dequantize_gemm"]


@pytest.mark.parametrize("flags", CASES.values(), ids=CASES)
def test_gemm_layout_in_autoawq(requant, bf16_sample, dequantize_gemm, tmp_path, flags):
    packed, dense = convert(requant, tmp_path, "gemm", flags)
    config, theirs = read_config(packed), read_tensors(packed)
    settings = config.pop("quantization_config")
    for module in packed_modules(theirs, ".qweight", flags):
        codes, zeros, scales = (
            theirs.pop(f"{module}.{p}") for p in ("qweight", "qzeros", "scales")
        )
        assert scales.dtype == torch.float16
        assert not any(dense in module for dense in settings["modules_to_not_convert"] or [])
        weight = dequantize_gemm(codes, zeros, scales.float(), 4, settings["group_size"])
        theirs[f"{module}.weight"] = weight.T.contiguous()
    assert_same_bits(read_tensors(dense), {name: weight.float() for name, weight in theirs.items()})

    unpacked = load_exactly(write_checkpoint(tmp_path / "unpacked", theirs, config))
    assert 1e-5 < kl_on_passage(load_exactly(bf16_sample), unpacked) < MAX_KL


@torch.no_grad()
def test_gemm_layout_in_transformers(requant, tmp_path):
    packed, dense = convert(requant, tmp_path, "gemm", SKIPS)
    tokens, tokens_file, logits_file = [list(range(300, 364))], tmp_path / "in", tmp_path / "out"
    tokens_file.write_text(json.dumps(tokens))
    subprocess.run(
        [sys.executable, ROOT / "peers" / "gemm_loader.py", packed, tokens_file, logits_file],
        env=os.environ | {"PYTHONPATH": str(Path(sys.prefix) / "gptqmodel")},
        check=True,
    )
    expected = load_exactly(dense)(torch.tensor(tokens)).logits
    assert kl_divergence(expected, load_file(logits_file)["logits"]) < 5e-4
