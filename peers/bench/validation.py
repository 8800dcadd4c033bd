"""Validation against computing the same figures with transformers."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench import texts
from bench.checkpoints import (
    LARGE_VOCABULARY,
    TWO_BLOCKS,
    Shape,
    bf16_sample,
    cached_synthetic,
    converted,
)
from bench.measure import AVX2_ONLY, Bench, Run
from bench.table import Row, speedup
from harness import SMOLLM2, VALIDATION_TEXT, download

WIDE_HEAD = Shape(layers=2, hidden=1024, mlp=3072, vocabulary=LARGE_VOCABULARY)
DEFAULT_WINDOWS = 8
# Relative, and wide enough for the peer, which rounds its hidden states and logits to BF16.
TOLERANCES = {
    "kl_mean": 0.05,
    "kl_p99": 0.15,
    "top1_agreement": 0.1,
    "perplexity_source": 0.02,
    "perplexity_candidate": 0.02,
}


@dataclass(frozen=True)
class Exam:
    name: str
    source: Path
    windows: int = DEFAULT_WINDOWS
    length: int = texts.WINDOW
    peer_dtype: str = "bfloat16"

    def __str__(self) -> str:
        return f"{self.name}, {self.windows}x{self.length} tokens"

    def write_windows(self, path: Path) -> Path:
        """Take the windows that requant would, and go round the text again if it runs out."""
        text = VALIDATION_TEXT.read_text(encoding="utf-8") * 4
        ids = texts.tokenize(self.source, text, self.length)[: self.windows]
        path.write_text(json.dumps(ids.tolist()))
        return path


def validation(bench: Bench) -> Iterator[Row]:
    """A model against its NF4: KL, top-1 agreement and perplexities, which must agree."""
    trained = Exam("SmolLM2-135M", bf16_sample(bench) if bench.tiny else download(SMOLLM2))
    blocks = Exam("2 blocks of 1B width", cached_synthetic(bench, TWO_BLOCKS))
    wide = Exam("2 blocks, 151,936 tokens in the vocabulary", cached_synthetic(bench, WIDE_HEAD))
    for exam in (trained, blocks, wide):
        exam = replace(exam, windows=1) if bench.tiny else exam
        row, theirs, figures = forward_passes(bench, exam)
        yield row
        yield whole_conversion(bench, exam, theirs, figures)

    yield forward_passes(bench, replace(blocks, windows=1, length=1024 if bench.tiny else 8192))[0]
    # Without AVX-512, PyTorch's products are far slower in BF16 than in F32.
    narrow = replace(trained, name=f"{trained.name}, AVX2 only", windows=4, peer_dtype="float32")
    yield forward_passes(bench.using(AVX2_ONLY), narrow)[0]


def forward_passes(bench: Bench, exam: Exam) -> tuple[Row, Run, dict[str, float]]:
    """Return the row, and the peer's cost and figures."""
    candidate = converted(bench, exam.source, "nf4")
    windows = exam.write_windows(bench.scratch / "windows.json")
    ours = bench.process(bench.probe, "compare", "-fast", exam.source, candidate, windows)
    theirs = bench.peer("bench.figures", exam.source, candidate, windows, exam.peer_dtype, "cpu")
    figures = json.loads((bench.output / "figures.json").read_text())
    check_agreement(exam, json.loads(ours.output), figures)
    row = speedup(f"Forward passes: {exam}", ours, "transformers", theirs, at_least=1.6)
    return row, theirs, figures


def whole_conversion(bench: Bench, exam: Exam, scoring: Run, figures: dict[str, float]) -> Row:
    """Ours also reads every weight back and checks gradients, which the peer is not asked to."""
    flags = ["--to", "nf4", "--samples", exam.windows, "--json"]
    ours = bench.command("convert", exam.source, bench.output, *flags)
    check_agreement(exam, json.loads(ours.output), figures)
    packing = bench.peer("bench.converters", exam.source, "nf4")
    theirs = Run(packing.seconds + scoring.seconds, max(packing.peak_bytes, scoring.peak_bytes), "")
    work = f"To NF4 with `--validate full`: {exam}"
    return speedup(work, ours, "transformers + bitsandbytes", theirs, at_least=None)


def check_agreement(exam: Exam, ours: dict[str, Any], theirs: dict[str, float]) -> None:
    for key, tolerance in TOLERANCES.items():
        if not math.isclose(ours[key], theirs[key], rel_tol=tolerance):
            raise RuntimeError(f"{exam}: {key} is {ours[key]}, and {theirs[key]} in transformers")
