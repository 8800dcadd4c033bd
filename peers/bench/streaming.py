"""Conversions that stream: their time against the peers and the disk, and their memory."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.checkpoints import (
    ONE_B,
    TEN_B,
    Shape,
    bf16_sample,
    cached_synthetic,
    converted,
    scratch_synthetic,
)
from bench.measure import Bench
from bench.stored import BLOCK_FP8, QUANTIZED
from bench.table import MIB, Row, against_copy, against_time, speedup
from harness import SAMPLE, SMOLLM2, download

PEER_NAMES = {
    "bf16": "compressed-tensors",
    "fp8": "llm-compressor",
    "nf4": "transformers + bitsandbytes",
    "nf4-by-tensor": "bitsandbytes",
}
MEMORY_LIMIT_MIB = 512


def convert(bench: Bench) -> Iterator[Row]:
    """Whole process with `--validate weights`. requant syncs what it writes; the peers do not."""
    bf16, fp8 = cached_synthetic(bench, ONE_B), cached_synthetic(bench, ONE_B, BLOCK_FP8)
    for work, source, target, at_least in [
        ("1B, block FP8 to BF16", fp8, "bf16", 4),
        ("1B, BF16 to NF4", bf16, "nf4", 15),
        ("1B, BF16 to block FP8", bf16, "fp8", None),
    ]:
        ours, copy = bench.interleave(
            partial(bench.convert, source, "--to", target), partial(bench.copy, bf16)
        )
        theirs = bench.peer("bench.converters", source, target)
        yield speedup(work, ours, PEER_NAMES[target], theirs, at_least)
        yield against_copy(work, ours, copy, at_most=2)

    small = [("Sample, block FP8 to BF16", SAMPLE, "bf16")]
    if not bench.tiny:
        small.append(("Sample, BF16 to NF4", bf16_sample(bench), "nf4"))
        small.append(("SmolLM2-135M, BF16 to NF4", download(SMOLLM2), "nf4"))
    for work, source, target in small:
        [ours] = bench.interleave(partial(bench.convert, source, "--to", target))
        theirs = bench.peer("bench.converters", source, target)
        yield speedup(work, ours, PEER_NAMES[target], theirs, at_least=None)


def memory(bench: Bench) -> Iterator[Row]:
    """Peak resident memory, Temporal's server included. The 10B rows need 30 GB of disk."""
    for size, shape in {"1B": ONE_B, "10B": TEN_B}.items():
        source = scratch_synthetic(bench, shape, BLOCK_FP8)
        for target in ("bf16", "nf4"):
            run = bench.convert(source, "--to", target)
            peak = run.peak_bytes / MIB
            yield Row(
                f"{size}, block FP8 to {target.upper()}",
                f"{peak:.0f} MiB, {run.seconds:.1f} s",
                f"limit: {MEMORY_LIMIT_MIB} MiB",
                peak / MEMORY_LIMIT_MIB,
                "the limit",
                at_most=1,
            )
        shutil.rmtree(source)


def formats(bench: Bench) -> Iterator[Row]:
    """Each decoder and FP8 output on the 1B model, against copying its BF16 files."""
    bf16 = cached_synthetic(bench, ONE_B)
    for encoding in QUANTIZED:
        source = scratch_synthetic(bench, ONE_B, encoding)
        ours, copy = bench.interleave(
            partial(bench.convert, source, "--to", "bf16"), partial(bench.copy, bf16)
        )
        yield against_copy(f"{encoding.name} to BF16", ours, copy, at_most=2)

    for scales in ("block", "channel"):
        job = partial(bench.convert, bf16, "--to", "fp8", "--scales", scales)
        ours, copy = bench.interleave(job, partial(bench.copy, bf16))
        yield against_copy(f"BF16 to {scales} FP8", ours, copy, at_most=2)
    yield from mixture_of_experts(bench)


def mixture_of_experts(bench: Bench) -> Iterator[Row]:
    sparse = Shape(layers=2, hidden=1024, mlp=1024, experts=32, active_experts=4)
    seconds = forward_and_gradient_seconds(bench, scratch_synthetic(bench, sparse))
    for baseline, shape in {
        "a dense model as wide as 4 experts": replace(sparse, experts=0, mlp=4 * sparse.mlp),
        "all 32 active": replace(sparse, active_experts=32),
    }.items():
        theirs = forward_and_gradient_seconds(bench, scratch_synthetic(bench, shape))
        work = "Forward and gradient validation, 4 of 32 experts active"
        yield against_time(work, seconds, baseline, theirs)


def forward_and_gradient_seconds(bench: Bench, source: Path) -> float:
    """Return what full validation of an FP8 copy takes beyond reading its weights back."""
    validate = partial(bench.command, "validate", source, converted(bench, source, "fp8"))
    full = validate(*(["--samples", 1] if bench.tiny else []))
    return full.seconds - validate("--validate", "weights").seconds
