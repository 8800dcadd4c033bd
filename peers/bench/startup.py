"""Commands that should answer at once."""

import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from safetensors import safe_open

from bench.checkpoints import LARGE_VOCABULARY, MANY_EXPERTS, Shape, cached_synthetic
from bench.measure import Bench, fastest
from bench.stored import BLOCK_FP8
from bench.table import Row, against_limit, against_time
from bench.tokenizer import large_tokenizer

THOUSAND_TENSORS = Shape(layers=111, hidden=128, mlp=128, vocabulary=LARGE_VOCABULARY)


def startup(bench: Bench) -> Iterator[Row]:
    """Whole processes. `plan` reads the tokenizer too, to prepare the default validation."""
    version, python = bench.interleave(
        partial(bench.command, "version"), partial(bench.process, sys.executable, "-c", "")
    )
    yield against_time("`version`", version.seconds, "starting Python alone", python.seconds)

    thousand = shutil.copytree(cached_synthetic(bench, THOUSAND_TENSORS), bench.scratch / "model")
    shutil.copy(large_tokenizer(bench), thousand / "tokenizer.json")
    many = cached_synthetic(bench, MANY_EXPERTS, BLOCK_FP8)
    for name, source, limit, targets in [
        ("1,000 tensors and 150,000 tokens", thousand, 0.2, ["nf4", "awq"]),
        ("90,000 tensors", many, 2, ["bf16"]),
    ]:
        for command in [*(f"plan --to {target}" for target in targets), "inspect"]:
            [run] = bench.interleave(partial(bench.command, *command.split(), source))
            yield against_limit(f"`{command}` of {name}", run, limit)
        theirs = fastest(partial(list_tensors, source), repeats=1)
        yield against_time(f"`inspect` of {name}", run.seconds, "safetensors", theirs)


def list_tensors(folder: Path) -> list[tuple[str, str, list[int]]]:
    tensors = []
    for shard in folder.glob("*.safetensors"):
        with safe_open(shard, framework="pt") as file:
            for name in file.offset_keys():
                stored = file.get_slice(name)
                tensors.append((name, stored.get_dtype(), stored.get_shape()))
    return tensors
