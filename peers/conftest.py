"""Fixtures that every conformance test may ask for."""

import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from harness import SAMPLE, SMOLLM2, Requant, build_probe, download


@pytest.fixture(scope="session")
def requant(tmp_path_factory: pytest.TempPathFactory) -> Requant:
    """`requant(*arguments)` returns the parsed --json; `requant.run` is for commands that fail."""
    return Requant(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def bf16_sample(requant: Requant, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The trained FP8 sample as a BF16 model folder."""
    folder = tmp_path_factory.mktemp("sample") / "bf16"
    requant("convert", SAMPLE, folder, "--to", "bf16", "--validate", "weights")
    return folder


@pytest.fixture(scope="session")
def smollm2() -> Path:
    return download(SMOLLM2)


@pytest.fixture(scope="session")
def llama_probe(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Any]:
    """Runs a command of probe/llama on windows of token ids, and returns what it prints."""
    folder = tmp_path_factory.mktemp("probe")
    program, windows_file = build_probe("llama", folder), folder / "windows.json"

    def run(command: str, *models: Path, windows: list[list[int]], out: Path | None = None) -> Any:
        windows_file.write_text(json.dumps(windows))
        files = [*models, windows_file, *([out] if out else [])]
        return json.loads(subprocess.check_output([program, command, *files]))

    return run
