"""Fixtures of the vLLM tests."""

import os

import pytest

from harness import Requant
from vllm_tests.outputs import Outputs

if os.environ.get("VLLM_NO_USAGE_STATS") != "1":
    raise pytest.UsageError("run `make conformance-vllm`, which turns off vLLM's telemetry")


@pytest.fixture(scope="session")
def outputs(requant: Requant, tmp_path_factory: pytest.TempPathFactory) -> Outputs:
    return Outputs(requant, tmp_path_factory.mktemp("outputs"))
