"""`--fast` with and without tuning, and a target KL, against bitsandbytes and auto-round."""

import json
import shutil
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file, save_file

from bench import awq
from bench.awq import Case
from bench.measure import Bench, Run
from bench.score import Scorer
from bench.table import Row, speedup
from harness import SMOLLM2

STEPS = 200
Scores = dict[str, float]


def quality(bench: Bench) -> Iterator[Row]:
    """Mean KL from the source in transformers, on 16x512 held-out tokens of each kind."""
    case = awq.sample(bench) if bench.tiny else awq.published(SMOLLM2, 32)
    scorer = case.scorer(bench)
    tuned = yield from options(bench, case, scorer, steps(bench, STEPS))
    theirs = case.kept_scores(
        bench, scorer, "auto-round", "W4A16", lambda: run_auto_round(bench, case)
    )
    yield from rows(f"{case}, AWQ tuned", tuned, "auto-round", theirs, at_most=1)


def quality_larger(bench: Bench) -> Iterator[Row]:
    """The same on a model that no setting was chosen on. auto-round would take hours on it."""
    case = awq.sample(bench) if bench.tiny else awq.published(awq.SMOLLM2_360M, 32)
    yield from options(bench, case, case.scorer(bench), steps(bench, STEPS // 2))


def steps(bench: Bench, count: int) -> int:
    return 2 if bench.tiny else count


def options(bench: Bench, case: Case, scorer: Scorer, steps: int) -> Generator[Row, None, Scores]:
    """Each option against the one before it. Returns the scores of tuned AWQ."""

    def score(*flags: object) -> Scores:
        bench.convert(case.source, "--fast", *flags)
        return scorer(bench.output)

    untuned, tuned = score(*case.flags(bench)), score(*case.flags(bench), "--tune", steps)
    yield from rows(f"{case}, AWQ --tune {steps}", tuned, "untuned", untuned, at_most=0.85)
    nf4 = ["--to", "nf4", "--calibrated", *case.data(bench)]
    plain, calibrated = plain_nf4(bench, case, scorer), score(*nf4)
    yield from rows(f"{case.name}, NF4 --calibrated", calibrated, "bitsandbytes", plain, 0.6)
    work = f"{case.name}, NF4 --tune {steps}"
    yield from rows(work, score(*nf4, "--tune", steps), "untuned", calibrated, at_most=0.85)
    return tuned


def rows(work: str, ours: Scores, peer: str, theirs: Scores, at_most: float) -> Iterator[Row]:
    for kind, kl in ours.items():
        baseline, ratio = f"{peer}: {theirs[kind]:.4f}", kl / theirs[kind]
        yield Row(f"{work}, on {kind}", f"{kl:.4f}", baseline, ratio, "the KL", at_most=at_most)


def plain_nf4(bench: Bench, case: Case, scorer: Scorer) -> Scores:
    bench.peer("bench.converters", case.source, "nf4")
    return scorer(bench.output)


def run_auto_round(bench: Bench, case: Case) -> Run:
    return bench.peer("bench.autoround", case.source, case.calibration(bench), case.group_size)


def tune_time(bench: Bench) -> Iterator[Row]:
    """From loading to saved files, on a model's first two blocks, with 200 steps for each."""
    case = awq.sample(bench) if bench.tiny else awq.published(SMOLLM2, 32)
    case = replace(case, source=first_blocks(case.source, bench.scratch / "cut", 2))
    ours = bench.convert(case.source, *case.flags(bench), "--fast", "--tune", steps(bench, STEPS))
    yield speedup(f"2 blocks of {case}", ours, "auto-round", run_auto_round(bench, case), 2)


def first_blocks(source: Path, folder: Path, count: int) -> Path:
    folder.mkdir()
    tensors = {
        name: tensor
        for shard in source.glob("*.safetensors")
        for name, tensor in load_file(shard).items()
        if not name.startswith("model.layers.") or int(name.split(".")[2]) < count
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": count}
    (folder / "config.json").write_text(json.dumps(config))
    for path in source.glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)
    return folder


def target_kl(bench: Bench) -> Iterator[Row]:
    """The size that a target costs, and the KL that transformers then finds on other text."""
    case = awq.sample(bench) if bench.tiny else awq.published(SMOLLM2, 32)
    scorer, target = case.scorer(bench), 0.15
    plain, plain_size = plain_nf4(bench, case, scorer), size_of(bench.output)
    bench.command("convert", case.source, bench.output, "--to", "nf4", "--target-kl", target)
    sizes = f"{size_of(bench.output) / 1e6:.0f} MB against {plain_size / 1e6:.0f}"
    work = f"{case.name}, NF4 --target-kl {target}, {sizes}"
    yield from rows(work, scorer(bench.output), "bitsandbytes", plain, at_most=1)


def size_of(folder: Path) -> int:
    return sum(shard.stat().st_size for shard in folder.glob("*.safetensors"))
