"""Calibrated and tuned outputs load unchanged, and transformers finds them closer to the source."""

import json

import torch
from bitsandbytes.functional import dequantize_4bit

from harness import SAMPLE, assert_same_bits, kl_on_passage, load_exactly, read_config, read_tensors

QUICK = ["--samples", 1, "--seq-len", 256]
DATA = ["--calibration-samples", 24]


def layout(folder):
    return {name: (t.dtype, t.shape) for name, t in read_tensors(folder).items()}


def test_calibrated_nf4_is_plain_nf4_with_better_codes(requant, bf16_sample, tmp_path):
    options = {"plain": [], "calibrated": ["--calibrated", *DATA], "tuned": ["--tune", 30, *DATA]}
    source, kl = load_exactly(bf16_sample), {}
    for name, flags in options.items():
        output, dense = tmp_path / name, tmp_path / f"{name}-bf16"
        requant("convert", SAMPLE, output, "--to", "nf4", *QUICK, *flags)
        assert layout(output) == layout(tmp_path / "plain")
        assert read_config(output) == read_config(tmp_path / "plain")

        requant("convert", output, dense, "--to", "bf16", "--validate", "weights")
        model = load_exactly(output)
        theirs = {
            name: dequantize_4bit(weight.data, weight.quant_state)
            for name, weight in model.named_parameters()
            if hasattr(weight, "quant_state")
        }
        assert len(theirs) == 28
        assert_same_bits({n: t for n, t in read_tensors(dense).items() if n in theirs}, theirs)
        kl[name] = kl_on_passage(source, model)
    assert max(kl["calibrated"], kl["tuned"]) < 0.7 * kl["plain"]


def test_tuned_awq_holds_the_weights_that_were_trained(requant, tmp_path):
    packed, dense = tmp_path / "awq", tmp_path / "f32"
    requant("convert", SAMPLE, packed, "--to", "awq", "--tune", 120, *QUICK, *DATA)
    layers = json.loads((packed / "requant-report.json").read_text())["calibration"]["layers"]
    assert any(layer["tuning"]["kept_step"] > 0 for layer in layers)
    assert requant("validate", SAMPLE, packed, *QUICK)["passed"]

    requant("convert", packed, dense, "--to", "f32", "--validate", "weights")
    exact = load_exactly(packed, dtype=torch.float32)
    exact(torch.tensor([[0]]))  # the first forward pass unpacks the weights
    ours, theirs = read_tensors(dense), exact.state_dict()
    assert_same_bits(ours, {name: theirs[name] for name in ours})
