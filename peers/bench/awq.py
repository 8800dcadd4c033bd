"""AWQ against llm-compressor, with the same calibration tokens, group size and cores."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from bench import texts
from bench.checkpoints import ONE_B, bf16_sample, cached_synthetic
from bench.measure import Bench, Run
from bench.score import Scorer
from bench.table import Row, speedup
from harness import SMOLLM2, download

HELD_OUT_WINDOWS = 16
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True)
class Case:
    name: str
    source: Path
    windows: int
    group_size: int

    def __str__(self) -> str:
        return f"{self.name}, {self.windows}x{texts.WINDOW} tokens, groups of {self.group_size}"

    def calibration(self, bench: Bench) -> Path:
        return texts.calibration(self.source, bench.wikitext, self.windows)

    def data(self, bench: Bench) -> list[object]:
        return ["--calibration", self.calibration(bench), "--calibration-samples", self.windows]

    def flags(self, bench: Bench) -> list[object]:
        return ["--to", "awq", "--group-size", self.group_size, *self.data(bench)]

    def run_peer(self, bench: Bench, method: str) -> Run:
        arguments = method, self.calibration(bench), self.group_size
        return bench.peer("bench.compressor", self.source, *arguments)

    def scorer(self, bench: Bench) -> Scorer:
        count = 1 if bench.tiny else HELD_OUT_WINDOWS
        return Scorer(self.source, texts.held_out(self.source, bench.wikitext, count))

    def kept_scores(
        self, bench: Bench, scorer: Scorer, package: str, method: str, run: Callable[[], Run]
    ) -> dict[str, float]:
        """A peer takes many minutes, so its outputs and their scores are kept between runs."""
        name = f"{self.name}-{method}-g{self.group_size}-{self.calibration(bench).stem}"
        folder = texts.CACHE / f"{package}-{version(package)}" / name
        if not folder.exists():
            run()
            folder.parent.mkdir(exist_ok=True)
            bench.output.rename(folder)
        scores = folder / f"scores-{scorer.key}.json"
        if not scores.exists():
            scores.write_text(json.dumps(scorer(folder)))
        return json.loads(scores.read_text())


def published(name: str, windows: int) -> Case:
    # 128 does not divide SmolLM2's widths.
    return Case(name.split("/")[1], download(name), windows, group_size=64)


def sample(bench: Bench) -> Case:
    return Case("sample", bf16_sample(bench), windows=2, group_size=128)


def awq_time(bench: Bench) -> Iterator[Row]:
    """From loading to saved files, with `--validate weights`."""
    if bench.tiny:
        cases = [sample(bench)]
    else:
        block = cached_synthetic(bench, replace(ONE_B, layers=1))
        cases = [Case("One block of 1B width", block, 32, 128)]
    for case in cases:
        convert = partial(bench.convert, case.source, *case.flags(bench))
        ours, fast = bench.interleave(convert, partial(convert, "--fast"))
        theirs = case.run_peer(bench, "AWQ")
        yield speedup(str(case), ours, "llm-compressor AWQ", theirs, at_least=4)
        yield speedup(f"{case}, --fast", fast, "llm-compressor AWQ", theirs, at_least=12)


def awq_quality(bench: Bench) -> Iterator[Row]:
    """Mean KL of `--fast` in transformers, on 16x512 held-out tokens of each kind."""
    windows = {SMOLLM2: 32, SMOLLM2_360M: 8}
    cases = [sample(bench)] if bench.tiny else [published(*case) for case in windows.items()]
    for case in cases:
        scorer = case.scorer(bench)
        bench.convert(case.source, *case.flags(bench), "--fast")
        ours = scorer(bench.output)
        limits = {"AWQ": 0.75, "GPTQ": 1.05, "AWQ+GPTQ": 1.05}
        for method, at_most in limits.items():
            run = partial(case.run_peer, bench, method)
            scores = case.kept_scores(bench, scorer, "llmcompressor", method, run)
            for kind, theirs in scores.items():
                baseline = f"llm-compressor {method}: {theirs:.4f}"
                work, kl = f"{case}, on {kind}", ours[kind]
                yield Row(work, f"{kl:.4f}", baseline, kl / theirs, "the KL", at_most=at_most)
