"""Servers that a section starts on loopback, and stops when it ends."""

import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench.measure import Bench, output_of
from harness import ROOT, TOOLS

LOOPBACK = "127.0.0.1"
START_SECONDS = 90


def cluster_tool(name: str) -> Path:
    """Return `temporal` or `weed`, which service.mk installs together."""
    folder = TOOLS / "cluster" / "bin"
    if not (folder / name).exists():
        output_of(["make", "-C", ROOT, f"TOOLS={TOOLS}", folder / "temporal"])
    return folder / name


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [bound.getsockname()[1] for bound in sockets]


@contextmanager
def running[T](bench: Bench, command: Sequence[object], ready: Callable[[str], T]) -> Iterator[T]:
    """Yield what `ready` makes of a server's output. It is tried until it no longer raises."""
    words, output, log = list(map(str, command)), bench.scratch / "stdout", bench.scratch / "stderr"
    with output.open("w") as stdout, log.open("w") as stderr:
        server = subprocess.Popen(words, env=bench.environment, stdout=stdout, stderr=stderr)
    try:
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                answer = ready(output.read_text())
                break
            except (RuntimeError, ValueError) as error:
                if server.poll() is not None or time.monotonic() > deadline:
                    messages = log.read_text()[-3000:]
                    raise RuntimeError(f"{words[0]} did not start:\n{messages}") from error
                time.sleep(0.2)
        yield answer
    finally:
        # Its data is scratch, so an orderly stop would only add waiting.
        server.kill()
        server.wait()
