"""Timing of whole processes, of calls and of Go benchmarks."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from harness import ROOT, Requant, build_probe

# Jobs shorter than this are repeated. On a virtual machine, the first to touch some memory is slow.
QUICK_SECONDS = 15
# What holds requant, PyTorch and the libraries under it to AVX2.
AVX2_ONLY = {
    "REQUANT_SIMD": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    output: str


@dataclass
class Bench:
    """The settings of a run, and its scratch folder. Each timed job replaces `output`."""

    scratch: Path
    wikitext: Path
    tiny: bool
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def output(self) -> Path:
        return self.scratch / "output"

    @cached_property
    def requant(self) -> Requant:
        return Requant(self.scratch / "home")

    @cached_property
    def probe(self) -> Path:
        return build_probe("llama", self.scratch)

    @property
    def environment(self) -> dict[str, str]:
        """Timings are of the CPU, unless a section shows its processes a GPU."""
        return self.requant.environment() | {"CUDA_VISIBLE_DEVICES": ""} | self.variables

    def using(self, variables: dict[str, str]) -> "Bench":
        """Return a bench whose processes get further environment variables."""
        return replace(self, variables=self.variables | variables)

    def settle(self) -> None:
        """Delete the last job's output, and wait until the disk has nothing left to write."""
        shutil.rmtree(self.output, ignore_errors=True)
        os.sync()

    def process(self, *command: object) -> Run:
        self.settle()
        meter = [sys.executable, "-I", "-S", str(Path(__file__).with_name("meter.py"))]
        return Run(**json.loads(output_of([*meter, *command], self.environment)))

    def command(self, *arguments: object) -> Run:
        return self.process(*self.requant.command(*arguments))

    def convert(self, source: Path, *flags: object) -> Run:
        return self.command("convert", source, self.output, "--validate", "weights", *flags)

    def keep_output(self, name: str) -> Path:
        """Move the last job's output out of the next one's way."""
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        return self.output.rename(self.scratch / name)

    def copy(self, folder: Path) -> Run:
        script = 'cp --recursive --dereference --reflink=never "$0" "$1" && sync'
        return self.process("sh", "-c", script, folder, self.output)

    def peer(self, module: str, source: Path, *arguments: object) -> Run:
        """Run a peer in a process of its own, which prints its time without Python's start-up."""
        run = self.process(sys.executable, "-m", module, source, self.output, *arguments)
        return replace(run, seconds=float(run.output.splitlines()[-1]))

    def interleave(self, *jobs: Callable[[], Run]) -> list[Run]:
        """Run jobs in turn, thrice if all are quick: each one's median time and most memory."""
        rounds = [[job() for job in jobs]]
        if not self.tiny and all(run.seconds < QUICK_SECONDS for run in rounds[0]):
            rounds += [[job() for job in jobs] for _ in range(2)]
        return [
            Run(statistics.median(r.seconds for r in runs), max(r.peak_bytes for r in runs), "")
            for runs in zip(*rounds, strict=True)
        ]

    def go_rates(self, package: str, pattern: str, unit: str, *flags: str) -> dict[str, float]:
        """Run Go benchmarks, and return the best of each one's figures in a unit."""
        effort = ["-benchtime=1x"] if self.tiny else ["-count=3"]
        command = [os.environ.get("GO", "go"), "-C", ROOT, "test", *flags, package]
        rates: dict[str, float] = {}
        printed = output_of([*command, "-run=^$", f"-bench={pattern}", *effort], self.environment)
        for line in printed.splitlines():
            if unit in (words := line.split()):
                name = words[0].split("/", 1)[1].rsplit("-", 1)[0]
                rates[name] = max(rates.get(name, 0), float(words[words.index(unit) - 1]))
        if not rates:
            raise RuntimeError(f"no benchmark of {package} matches {pattern} and reports {unit}")
        return rates


def output_of(command: Sequence[object], environment: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    finished = subprocess.run(words, env=environment, capture_output=True, text=True)
    if finished.returncode != 0:
        messages = finished.stdout + finished.stderr
        raise RuntimeError(f"{' '.join(words)} exited {finished.returncode}:\n{messages[-3000:]}")
    return finished.stdout


def fastest(work: Callable[[], object], repeats: int) -> float:
    """Return the seconds that the quickest of several calls takes."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
