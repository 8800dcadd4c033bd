"""Start vLLM on a checkpoint in this process, inspect what it loads, and score a text."""

import contextlib
import gc
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
from vllm import LLM, EngineArgs, ModelRegistry, SamplingParams, distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import base_loader, get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from harness import VALIDATION_TEXT, read_config
from vllm_tests import kernels, parameters

TEXT = VALIDATION_TEXT.read_text()[:1200]
MAX_TOKENS = 512


@dataclass(frozen=True)
class Run:
    tokens: list[int]
    # Of each token but the first, given those before it.
    logprobs: torch.Tensor
    # How the loaded parameters differ from the checkpoint.
    faults: list[str]


def engine_options(folder: Path) -> dict[str, Any]:
    """Return the arguments of LLM. None of them says how the model is quantized."""
    config = read_config(folder)
    # vLLM would start another Python to inspect a model class that is not imported yet.
    architecture = config["architectures"][0]
    ModelRegistry.register_model(architecture, ModelRegistry._try_load_model_cls(architecture))
    return {
        "model": str(folder),
        "enforce_eager": True,
        "max_model_len": MAX_TOKENS,
        "max_num_batched_tokens": MAX_TOKENS,
        "max_num_seqs": 1,
        "num_gpu_blocks_override": 64,
        "use_tqdm_on_load": False,
        # Latent attention then runs the same way with and without AMX.
        "attention_backend": "CPU_MLA" if "kv_lora_rank" in config else None,
    }


@contextlib.contextmanager
def patched(fallbacks: Iterable[str]) -> Iterator[pytest.MonkeyPatch]:
    """Put fallbacks in place for one engine, and clear the state that it leaves."""
    with pytest.MonkeyPatch.context() as patch:
        for kernel in fallbacks:
            kernels.FALLBACKS[kernel](patch)
        # vLLM's many full collections would take most of the time.
        patch.setattr(gc, "collect", lambda generation=2: 0)
        try:
            yield patch
        finally:
            distributed.cleanup_dist_env_and_memory()


def check_loading(patch: pytest.MonkeyPatch, folder: Path, faults: list[str]) -> None:
    """Poison the parameters before load_weights, and compare them before kernels repack them."""
    create, process = base_loader.initialize_model, base_loader.process_weights_after_loading

    def create_poisoned(**arguments: Any) -> Any:
        model = create(**arguments)
        parameters.poison(model)
        return model

    def compare_and_process(model: Any, *arguments: Any) -> None:
        faults.extend(parameters.find_faults(model, folder))
        process(model, *arguments)

    patch.setattr(base_loader, "initialize_model", create_poisoned)
    patch.setattr(base_loader, "process_weights_after_loading", compare_and_process)


def load(folder: Path, fallbacks: Iterable[str], ranks: int = 1) -> Any:
    """Build and load the last tensor-parallel rank's part of a model, with no engine around it."""
    with patched(fallbacks) as patch, tempfile.TemporaryDirectory() as rendezvous:
        config = EngineArgs(**engine_options(folder)).create_engine_config()
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            distributed.init_distributed_environment(1, 0, f"file://{rendezvous}/store", 0, "gloo")
            distributed.initialize_model_parallel()
            # Ranks do not talk while they load, so one process can pose as any of them.
            patch.setattr(distributed.get_tp_group(), "world_size", ranks)
            patch.setattr(distributed.get_tp_group(), "rank_in_group", ranks - 1)
            config.parallel_config.tensor_parallel_size = ranks
            config.model_config.verify_with_parallel_config(config.parallel_config)
            # This raises on a CPU. vLLM's worker, which does not run here, replaces it too.
            patch.setattr(torch.accelerator, "empty_cache", lambda: None)
            loader = get_model_loader(config.load_config)
            model = loader.create_model(config, config.model_config)
            parameters.poison(model)
            loader.load_weights(model, config.model_config)
    return model


def run(folder: Path, fallbacks: Iterable[str], **options: Any) -> Run:
    """Score TEXT, as the checkpoint's own tokenizer splits it."""
    faults: list[str] = []
    with patched(fallbacks) as patch:
        check_loading(patch, folder, faults)
        llm = LLM(**engine_options(folder), **options)
        try:
            scoring = SamplingParams(max_tokens=1, prompt_logprobs=0)
            (result,) = llm.generate(TEXT, scoring, use_tqdm=False)
        finally:
            llm.llm_engine.engine_core.shutdown()
    tokens = result.prompt_token_ids
    scored = zip(tokens[1:], result.prompt_logprobs[1:], strict=True)
    return Run(tokens, torch.tensor([entry[token].logprob for token, entry in scored]), faults)
