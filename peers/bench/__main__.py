"""Time requant beside the peers, and print a Markdown table for each section."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import traceback
from importlib.metadata import version
from pathlib import Path

from cpuinfo import get_cpu_info

from bench import (
    awq,
    blocks,
    bucket,
    compute,
    gpu,
    interfaces,
    odd,
    quality,
    rounding,
    scale,
    startup,
    streaming,
    table,
    tokenizer,
    validation,
)
from bench.measure import Bench
from bench.texts import CACHE

SECTIONS = {
    "convert": streaming.convert,
    "large": scale.large,
    "odd": odd.odd,
    "memory": streaming.memory,
    "validation": validation.validation,
    "growth": scale.growth,
    "forward": compute.forward,
    "backward": compute.backward,
    "families": blocks.families,
    "families-awq": blocks.families_awq,
    "rounding": rounding.rounding,
    "rounding-large": rounding.rounding_large,
    "rounding-peer": rounding.rounding_peer,
    "rounding-tuned": rounding.rounding_tuned,
    "rounding-mixture": rounding.rounding_mixture,
    "awq-time": awq.awq_time,
    "awq-quality": awq.awq_quality,
    "quality": quality.quality,
    "quality-larger": quality.quality_larger,
    "tune-time": quality.tune_time,
    "target-kl": quality.target_kl,
    "formats": streaming.formats,
    "kernels": compute.kernels,
    "tokenizer": tokenizer.tokenizer,
    "startup": startup.startup,
    "interfaces": interfaces.interfaces,
    "packages": interfaces.packages,
    "s3": bucket.s3,
    "gpu": gpu.gpu,
}
PEERS = ["torch", "transformers", "bitsandbytes", "compressed-tensors", "llmcompressor"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench BENCH=", description=__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS, help="default: all")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to check that it all runs")
    parser.add_argument(
        "--wikitext",
        type=Path,
        required=True,
        help="a folder with WikiText-2's valid.txt and test.txt (WIKITEXT in make)",
    )
    return parser.parse_args()


def describe_machine() -> str:
    cpu = get_cpu_info()
    features = [flag for flag in ("avx2", "avx512f", "avx512_bf16") if flag in cpu["flags"]]
    peers = ", ".join(f"{name} {version(name)}" for name in PEERS)
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {cpu['brand_raw']} ({', '.join(features)}); {peers}."


def run_section(name: str, arguments: argparse.Namespace, machine: str) -> None:
    section = SECTIONS[name]
    print(f"## {name}\n\n{section.__doc__}\n{machine}\n", flush=True)
    if arguments.tiny:
        print("Toy sizes stand in for the models named: these figures mean nothing.\n")
    start = time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=CACHE) as scratch:
        bench = Bench(Path(scratch), arguments.wikitext, arguments.tiny)
        for index, row in enumerate(section(bench)):
            print(f"{table.HEADER}\n{row}" if index == 0 else row, flush=True)
    print(f"\nThis section took {time.perf_counter() - start:.0f} s.\n")


def main() -> int:
    arguments, machine, failed = parse_arguments(), describe_machine(), []
    CACHE.mkdir(parents=True, exist_ok=True)
    for name in arguments.sections or SECTIONS:
        try:
            run_section(name, arguments, machine)
        except (OSError, RuntimeError, subprocess.SubprocessError):
            traceback.print_exc()
            failed.append(name)
    if failed:
        print(f"Sections that did not finish: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
