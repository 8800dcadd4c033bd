"""Fixtures that every conformance test may ask for."""

from pathlib import Path

import pytest

from harness import SAMPLE, SMOLLM2, Requant, download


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
