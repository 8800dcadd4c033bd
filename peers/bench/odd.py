"""Streaming conversions of inputs that are unlike the usual model, and on an older CPU."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.checkpoints import MANY_EXPERTS, ONE_B, Shape, cached_single_weight, cached_synthetic
from bench.measure import AVX2_ONLY, Bench
from bench.stored import BF16, BLOCK_FP8, Encoding
from bench.streaming import PEER_NAMES
from bench.table import Row, against_copy, speedup

HUGE_WEIGHT = 16384, 32768
ODD_WIDTHS = Shape(layers=8, hidden=1984, mlp=8191)
HALF_B = replace(ONE_B, layers=8)


def odd(bench: Bench) -> Iterator[Row]:
    """With `--validate weights`, against the peer and against copying the BF16 files."""
    synthetic = partial(cached_synthetic, bench)
    huge = partial(cached_single_weight, bench, HUGE_WEIGHT)
    yield from conversions(bench, "One weight of 16384x32768", huge)
    tiny = partial(synthetic, MANY_EXPERTS)
    yield from conversions(bench, "45,000 weights of 32x128", tiny, "--pack-experts")
    yield from conversions(bench, "0.5B, widths 1984 and 8191", partial(synthetic, ODD_WIDTHS))
    yield from conversions(bench.using(AVX2_ONLY), "0.5B, AVX2 only", partial(synthetic, HALF_B))


def conversions(
    bench: Bench, name: str, stored_as: Callable[[Encoding], Path], *nf4_flags: str
) -> Iterator[Row]:
    bf16, fp8 = stored_as(BF16), stored_as(BLOCK_FP8)
    to_bf16, to_nf4, to_fp8, copy = bench.interleave(
        partial(bench.convert, fp8, "--to", "bf16"),
        partial(bench.convert, bf16, "--to", "nf4", *nf4_flags),
        partial(bench.convert, bf16, "--to", "fp8"),
        partial(bench.copy, bf16),
    )
    for work, ours, source, peer in [
        (f"{name}, block FP8 to BF16", to_bf16, fp8, "bf16"),
        (f"{name}, BF16 to NF4", to_nf4, bf16, "nf4-by-tensor"),
    ]:
        theirs = bench.peer("bench.converters", source, peer)
        yield speedup(work, ours, PEER_NAMES[peer], theirs, at_least=None)
        yield against_copy(work, ours, copy, at_most=None)
    yield against_copy(f"{name}, BF16 to FP8", to_fp8, copy, at_most=None)
