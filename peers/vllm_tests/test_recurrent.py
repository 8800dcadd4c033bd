"""The outputs of Qwen3.5, Qwen3-Next and Nemotron-H."""

import sys
from unittest.mock import MagicMock

import pytest

from harness import read_tensors
from vllm_tests import engine, parameters
from vllm_tests.outputs import Case, disagreement

CASES = [
    Case("qwen3_5_text", "awq"),
    Case("qwen3_5_text", "channel", scattered=True),
    Case("qwen3_5_moe_text", "awq"),
    Case("qwen3_next", "block"),
    Case("nemotron_h", "awq"),
    Case("nemotron_h", "channel", scattered=True),
]
# vLLM's Qwen3.5 imports these for pictures and video. They need torchvision, and text does not.
PICTURE_MODULES = [
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",
    "transformers.models.qwen3_vl.video_processing_qwen3_vl",
]


def as_vllm_holds_them(folder):
    """Return a checkpoint's tensors as find_faults knows them. Only Nemotron's differ."""
    tensors = {}
    for name, tensor in read_tensors(folder).items():
        name = name.replace("backbone.", "model.").replace(".embeddings.", ".embed_tokens.")
        if name.endswith("mixer.A_log"):
            name, tensor = name.removesuffix("_log"), -tensor.float().exp()
        tensors[name] = tensor
    return tensors


@pytest.mark.parametrize("case", CASES, ids=str)
def test_output_gives_the_perplexity_of_transformers(outputs, monkeypatch, case):
    monkeypatch.setattr(parameters, "read_tensors", as_vllm_holds_them)
    for module in PICTURE_MODULES:
        monkeypatch.setitem(sys.modules, module, MagicMock())
    run = engine.run(outputs.output(case), case.fallbacks)
    assert disagreement(case, run.logprobs, outputs.reference(case, run.tokens)) == []
    assert run.faults == []
