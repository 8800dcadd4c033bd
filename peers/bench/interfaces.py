"""The same job through each interface, and the rates of the Go packages on their own."""

import json
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from typing import Any
from urllib.parse import parse_qs, urlsplit

import numpy as np

from bench.checkpoints import ONE_B, cached_synthetic
from bench.measure import Bench, Run, fastest
from bench.servers import LOOPBACK, cluster_tool, running
from bench.stored import BLOCK_FP8
from bench.table import Row, against_time, rate
from harness import SAMPLE

POLL_SECONDS = 0.02
# The BF16 size of the weight in codec/format's benchmarks.
CODEC_BYTES = 2 * 2048 * 4096


def interfaces(bench: Bench) -> Iterator[Row]:
    """Block FP8 to BF16 with `--validate weights`, on a `requant serve` that is already up."""
    served = bench.using({"REQUANT_HOME": str(bench.scratch / "served")})
    command = bench.requant.command("serve", "--listen", f"{LOOPBACK}:0", "--json")
    sources = {"Sample": SAMPLE, "1B": cached_synthetic(bench, ONE_B, BLOCK_FP8)}
    with running(served, command, ready=json.loads) as server:
        for name, source in sources.items():
            request = {"source": str(source), "output": str(bench.output)}
            request |= {"to": "bf16", "validate": "weights"}
            jobs = {
                "`requant convert`": partial(served.convert, source, "--to", "bf16"),
                "`temporal`": partial(by_temporal, bench.using(server["environment"]), request),
                "the JSON API": partial(by_api, bench, server["url"], request),
            }
            alone = partial(bench.convert, source, "--to", "bf16")
            own, *runs = bench.interleave(alone, *jobs.values())
            for interface, run in zip(jobs, runs, strict=True):
                work = f"{name}, submitted by {interface}"
                yield against_time(work, run.seconds, "the command's own server", own.seconds)


def by_temporal(bench: Bench, request: dict[str, str]) -> Run:
    execute = [cluster_tool("temporal"), "workflow", "execute", "--disable-config-file"]
    workflow = ["--type", "Convert", "--task-queue", "requant", "--input", json.dumps(request)]
    return bench.process(*execute, *workflow)


def by_api(bench: Bench, url: str, request: dict[str, str]) -> Run:
    address = urlsplit(url)
    headers = {"Authorization": f"Bearer {parse_qs(address.query)['token'][0]}"}

    def call(method: str, path: str, body: str | None = None) -> Any:
        with closing(HTTPConnection(address.netloc, timeout=60)) as connection:
            connection.request(method, path, body, headers)
            answer = json.load(connection.getresponse())
        if "error" in answer:
            raise RuntimeError(f"{method} {path}: {answer['error']}")
        return answer

    def submit_and_wait() -> None:
        submitted = call("POST", "/api/jobs", json.dumps(request))
        path = f"/api/jobs/{submitted['id']}?run={submitted['run']}"
        while (job := call("GET", path))["state"] == "running":
            time.sleep(POLL_SECONDS)
        if job["state"] != "passed":
            raise RuntimeError(f"the job did not pass: {job}")

    bench.settle()
    return Run(fastest(submit_and_wait, repeats=1), peak_bytes=0, output="")


def packages(bench: Bench) -> Iterator[Row]:
    """The formats called from Go on one core, in bytes of BF16, with no files and no server."""
    source, copy = np.ones((2, CODEC_BYTES), np.uint8)
    limit = CODEC_BYTES / fastest(partial(np.copyto, copy, source), repeats=10) / 1e6
    for benchmark in ("Decode", "Encode"):
        rates = bench.go_rates(
            "./codec/format", f"^Benchmark{benchmark}$", "MB/s", "-benchtime=0.1s"
        )
        for name, ours in rates.items():
            yield rate(f"{benchmark} {name}", "MB/s", ours, "copying memory", limit)
