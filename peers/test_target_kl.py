"""Outputs with a target for their KL mix formats, and load as they are stored."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from harness import (
    ROOT,
    SAMPLE,
    VALIDATION_TEXT,
    kl_divergence,
    load_exactly,
    read_config,
    read_tensors,
)

WINDOWS, LENGTH = 2, 128
FUSED = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]
CASES = {
    "nf4": ["--to", "nf4"],
    "compressed-tensors": ["--to", "awq", "--calibration-samples", 8],
    "gemm": ["--to", "awq", "--calibration-samples", 8, "--layout", "gemm"],
}
SKIP_LISTS = {
    "nf4": "llm_int8_skip_modules",
    "compressed-tensors": "ignore",
    "gemm": "modules_to_not_convert",
}


def validation_windows():
    """The windows that the gate reads: consecutive, and each after the tokenizer's own prefix."""
    tokenizer = Tokenizer.from_file(str(SAMPLE / "tokenizer.json"))
    ids = tokenizer.encode(VALIDATION_TEXT.read_text(), add_special_tokens=False).ids
    prefix = tokenizer.encode("").ids
    step = LENGTH - len(prefix)
    return [prefix + ids[i * step : (i + 1) * step] for i in range(WINDOWS)]


@torch.no_grad()
def logits_in_transformers(kind, folder, windows):
    if kind != "gemm":
        # In training mode bitsandbytes leaves its weights as they are stored.
        return load_exactly(folder).train()(torch.tensor(windows)).logits
    tokens, logits = folder.with_name("tokens"), folder.with_name("logits")
    tokens.write_text(json.dumps(windows))
    subprocess.run(
        [sys.executable, ROOT / "peers" / "gemm_loader.py", folder, tokens, logits],
        env=os.environ | {"PYTHONPATH": str(Path(sys.prefix) / "gptqmodel")},
        check=True,
    )
    return load_file(logits)["logits"]


@pytest.mark.parametrize("kind", CASES)
def test_mixed_output_loads_and_meets_its_target(requant, bf16_sample, tmp_path, kind):
    output, flags = tmp_path / "output", [*CASES[kind], "--samples", WINDOWS, "--seq-len", LENGTH]
    target = 0.75 * requant("convert", bf16_sample, tmp_path / "plain", *flags)["kl_mean"]
    report = requant("convert", bf16_sample, output, "--target-kl", target, *flags)
    dense = set(report["search"]["dense"])
    formats = {module["format"] for module in report["search"].get("formats", [])}
    assert report["kl_mean"] <= target
    assert len(formats) > 1 if kind == "compressed-tensors" else dense and not formats

    source, stored = read_tensors(bf16_sample), read_tensors(output)
    linears = {name.removesuffix(".weight") for name in source if "_proj" in name}
    as_stored = {module: stored.get(f"{module}.weight") for module in linears}
    floats = {m: t for m, t in as_stored.items() if t is not None and t.is_floating_point()}
    assert floats.keys() == dense
    assert all(torch.equal(floats[module], source[f"{module}.weight"]) for module in dense)

    # Loaders match entries exactly, as prefixes, or as substrings: all three must agree.
    listed = read_config(output)["quantization_config"][SKIP_LISTS[kind]]
    assert dense == linears & set(listed)
    assert dense == {module for module in linears if any(entry in module for entry in listed)}
    for parent, _, name in (module.rpartition(".") for module in dense):
        assert all(
            f"{parent}.{part}" in dense for parts in FUSED if name in parts for part in parts
        )

    windows = validation_windows()
    with torch.no_grad():
        expected = load_exactly(bf16_sample, dtype=torch.float32)(torch.tensor(windows)).logits
    theirs = kl_divergence(expected, logits_in_transformers(kind, output, windows))
    # They compute in 16 bits, which adds a little.
    assert theirs == pytest.approx(report["kl_mean"], abs=4e-4)
