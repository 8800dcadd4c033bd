"""Jobs of ten times the usual size, in bytes, in depth and in samples."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import texts
from bench.awq import Case
from bench.checkpoints import ONE_B, Shape, cached_synthetic, converted, scratch_synthetic
from bench.measure import Bench, Run
from bench.stored import BLOCK_FP8
from bench.table import Row, against_copy, tenfold

EIGHT_GB = replace(ONE_B, layers=70)
SMALL = Shape(layers=2, hidden=1024, mlp=2048)
CONVERSIONS = {"bf16": "block FP8 to BF16", "nf4": "BF16 to NF4", "fp8": "BF16 to block FP8"}
COPY, WARM, COLD = "copy", "in the page cache", "from a cold cache"
SHARE_OF_COPY = 1.25


def large(bench: Bench) -> Iterator[Row]:
    """Streaming at 8.5 GB of BF16, against copying those files. Needs 18 GB of disk."""
    tenth = stream(bench, replace(EIGHT_GB, layers=EIGHT_GB.layers // 10), [WARM])
    whole = stream(bench, EIGHT_GB, [WARM, COLD])
    for target, work in CONVERSIONS.items():
        for cache in (WARM, COLD):
            ours, copy = whole[target, cache], whole[COPY, cache]
            yield against_copy(f"8.5 GB, {work}, {cache}", ours, copy, SHARE_OF_COPY)
        yield from tenfold(f"8.5 GB, {work}", whole[target, WARM], tenth[target, WARM])


def stream(bench: Bench, shape: Shape, caches: list[str]) -> dict[tuple[str, str], Run]:
    """The first job's output is the others' source, so that what is in use fits in memory."""
    runs = {}

    def measure(name: str, job: Callable[..., Run], source: Path, *flags: str) -> None:
        def once(cache: str) -> Run:
            bench.settle()
            (evict if cache == COLD else preload)(source)
            return job(source, *flags)

        for cache in caches:
            [runs[name, cache]] = bench.interleave(partial(once, cache))

    fp8 = scratch_synthetic(bench, shape, BLOCK_FP8)
    measure("bf16", bench.convert, fp8, "--to", "bf16")
    bf16 = bench.keep_output("bf16")
    shutil.rmtree(fp8)
    measure(COPY, bench.copy, bf16)
    for target in ("nf4", "fp8"):
        measure(target, bench.convert, bf16, "--to", target)
    shutil.rmtree(bf16)
    return runs


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache. They must have been synced."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def preload(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file, Path(os.devnull).open("wb") as nowhere:
            shutil.copyfileobj(file, nowhere)


def growth(bench: Bench) -> Iterator[Row]:
    """Ten times the samples and ten times the depth, from 8 windows and 2 blocks of width 1024."""
    windows = 1 if bench.tiny else 8
    shallow = cached_synthetic(bench, SMALL)
    deep = cached_synthetic(bench, replace(SMALL, layers=10 * SMALL.layers))
    for work, job in {"`validate` of NF4": validate, "AWQ": calibrate}.items():
        [usual] = bench.interleave(partial(job, bench, shallow, windows))
        yield from tenfold(f"{work}, 80 windows", job(bench, shallow, 10 * windows), usual)
        yield from tenfold(f"{work}, 20 blocks", job(bench, deep, windows), usual)


def validate(bench: Bench, source: Path, windows: int) -> Run:
    text = ["--text", texts.wikitext_split(bench.wikitext, "test"), "--samples", windows]
    return bench.command("validate", source, converted(bench, source, "nf4"), *text)


def calibrate(bench: Bench, source: Path, windows: int) -> Run:
    return bench.convert(source, *Case("Small", source, windows, group_size=128).flags(bench))
