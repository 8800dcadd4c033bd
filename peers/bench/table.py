"""The rows of a benchmark's Markdown table."""

from collections.abc import Iterator
from dataclasses import dataclass

from bench.measure import Run

HEADER = "| Work | requant | Baseline | Measured | Target | Met |\n" + "| --- " * 6 + "|"
MIB = 2**20
# For ten times the work: linear time and level memory, with room for noise.
TIME_GROWTH, MEMORY_GROWTH = 11, 1.25


@dataclass(frozen=True)
class Row:
    """A ratio to a baseline, with `meaning` saying which way it runs. Not all have a target."""

    work: str
    ours: str
    baseline: str
    ratio: float | None
    meaning: str
    at_least: float | None = None
    at_most: float | None = None

    def __str__(self) -> str:
        if self.ratio is None:
            return f"| {self.work} | {self.ours} | {self.baseline} | | | |"
        target, met, verdicts = "", "", {True: "yes", False: "**no**"}
        if self.at_least is not None:
            target, met = f"≥ {self.at_least:g}x", verdicts[self.ratio >= self.at_least]
        if self.at_most is not None:
            target, met = f"≤ {self.at_most:g}x", verdicts[self.ratio <= self.at_most]
        measured = f"{self.ratio:.2f}x {self.meaning}"
        return f"| {self.work} | {self.ours} | {self.baseline} | {measured} | {target} | {met} |"


def cost(run: Run) -> str:
    return f"{run.seconds:.2f} s, {run.peak_bytes / MIB:.0f} MiB"


def speedup(work: str, ours: Run, peer: str, theirs: Run, at_least: float | None) -> Row:
    ratio = theirs.seconds / ours.seconds
    return Row(work, cost(ours), f"{peer}: {cost(theirs)}", ratio, "as fast", at_least=at_least)


def against_copy(work: str, ours: Run, copy: Run, at_most: float | None) -> Row:
    baseline, ratio = f"cp + sync: {copy.seconds:.2f} s", ours.seconds / copy.seconds
    return Row(work, cost(ours), baseline, ratio, "the time", at_most=at_most)


def against_limit(work: str, ours: Run, seconds: float) -> Row:
    ratio = ours.seconds / seconds
    return Row(work, cost(ours), f"limit: {seconds:g} s", ratio, "the limit", at_most=1)


def against_time(work: str, ours: float, baseline: str, theirs: float) -> Row:
    """Compare seconds alone, where the work is not that of one measured process."""
    return Row(work, f"{ours:.3f} s", f"{baseline}: {theirs:.3f} s", ours / theirs, "the time")


def tenfold(work: str, large: Run, small: Run) -> Iterator[Row]:
    cells = work, cost(large), f"a tenth: {cost(small)}"
    yield Row(*cells, large.seconds / small.seconds, "the time", at_most=TIME_GROWTH)
    yield Row(*cells, large.peak_bytes / small.peak_bytes, "the memory", at_most=MEMORY_GROWTH)


def rate(
    work: str, unit: str, ours: float, peer: str, theirs: float, at_least: float | None = None
) -> Row:
    baseline = f"{peer}: {theirs:.0f} {unit}"
    return Row(work, f"{ours:.0f} {unit}", baseline, ours / theirs, "as fast", at_least=at_least)
