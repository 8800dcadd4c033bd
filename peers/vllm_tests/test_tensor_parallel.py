"""The plan's notes on tensor parallelism, against what vLLM loads at each size."""

import re

import pytest
from vllm.model_executor.layers.fused_moe import RoutedExperts

from vllm_tests import engine, kernels
from vllm_tests.models import DEEPSEEK, Model
from vllm_tests.outputs import LAYOUTS, Case

SIZES = [1, 2, 3, 4, 6, 8]
BASE = {"num_hidden_layers": 1, "head_dim": 128, "intermediate_size": 768}
SIX_HEADS = BASE | {"hidden_size": 384, "num_attention_heads": 6, "num_key_value_heads": 3}
LATENT = DEEPSEEK | {"num_hidden_layers": 2, "intermediate_size": 512, "v_head_dim": 128}
# Each is named for what limits its sizes.
MODELS = {
    "heads": Model("llama", SIX_HEADS | {"vocab_size": 2100}),  # padded to 2112
    "vocabulary": Model("llama", SIX_HEADS),
    "mlp": Model("llama", BASE | {"num_attention_heads": 8}),
    "experts": Model("mixtral", BASE | {"intermediate_size": 256}),
    "shared_experts": Model("deepseek_v3", LATENT),
}


def listed(notes):
    found = re.search(r"tensor-parallel sizes: ([\d, ]+)", " ".join(notes))
    return [size for size in map(int, found[1].split(",")) if size in SIZES] if found else []


def load_at_each_size(output):
    """Return the last rank's part of the model, for each size that vLLM accepts."""
    models = {}
    for size in SIZES:
        try:
            models[size] = engine.load(output, kernels.FALLBACKS, size)
        except (AssertionError, ValueError) as refusal:
            print(f"size {size}: {refusal!r}")
    return models


def cuts_blocks(module):
    """Whether vLLM split the experts' FP8 blocks into smaller ones, which few kernels take."""
    return isinstance(module, RoutedExperts) and module.quant_method.weight_scale_refine


def plan_and_load(requant, folder, name, flags):
    source, output = MODELS[name].write(folder), folder / "output"
    requant("convert", source, output, *flags, "--validate", "weights")
    return requant("plan", source, *flags)["notes"], load_at_each_size(output)


@pytest.mark.parametrize("group_size", [32, 128])
@pytest.mark.parametrize("name", MODELS)
def test_awq_sizes(requant, tmp_path, name, group_size):
    flags = ["--to", "awq", "--awq-stages", "none", "--group-size", group_size]
    notes, models = plan_and_load(requant, tmp_path, name, flags)
    assert listed(notes) == list(models)


@pytest.mark.parametrize("name", MODELS)
def test_block_fp8_sizes(requant, tmp_path, name):
    notes, models = plan_and_load(requant, tmp_path, name, LAYOUTS["block"])
    assert listed(notes) == [
        size for size, model in models.items() if not any(map(cuts_blocks, model.modules()))
    ]


@pytest.mark.parametrize(("layout", "sizes"), [("channel", [1, 2, 4]), ("nf4", [1])])
def test_sizes_that_the_plan_does_not_list(outputs, layout, sizes):
    assert list(load_at_each_size(outputs.output(Case("sample", layout)))) == sizes
