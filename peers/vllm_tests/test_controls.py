"""Negative controls: the checks of test_outputs.py must catch outputs that are damaged."""

import json
import shutil

import pytest
from safetensors.torch import save_file

from harness import read_config, read_tensors
from vllm_tests import engine, parameters
from vllm_tests.outputs import QUANTIZED, Case, disagreement

SKIP_LISTS = {"ignore", "ignored_layers", "modules_to_not_convert", "llm_int8_skip_modules"}
QUICK_AWQ = [pytest.param("awq", marks=pytest.mark.quick), *QUANTIZED[1:]]


def with_skip_list(output, folder, change):
    shutil.copytree(output, folder)
    config = read_config(folder)
    quantization = config["quantization_config"]
    for key in SKIP_LISTS & quantization.keys():
        quantization[key] = change(quantization[key])
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def with_tensors(output, folder, tensors):
    shutil.copytree(output, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(tensors, folder / "model.safetensors")
    return folder


def is_scale(name):
    return any(word in name for word in ("scale", "absmax"))


def load_faults(folder, case):
    """Return how the parameters differ from the checkpoint, or vLLM's own refusal to load it."""
    try:
        model = engine.load(folder, case.fallbacks)
    except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError) as refusal:
        return [repr(refusal)]
    return parameters.find_faults(model, folder)


@pytest.mark.parametrize("layout", QUICK_AWQ)
def test_a_wrong_skip_list_is_caught(outputs, tmp_path, layout):
    case = Case("qwen2", layout, scattered=True)

    def faults(name, change):
        return load_faults(with_skip_list(outputs.output(case), tmp_path / name, change), case)

    assert faults("same", list) == []
    assert faults("short", lambda names: [name for name in names if "down_proj" not in name])
    assert faults("long", lambda names: [*names, "model.layers.2.self_attn.o_proj"])


@pytest.mark.parametrize("layout", ["awq", "gemm", "channel", "block"])
def test_an_expert_without_its_scales_is_caught(outputs, tmp_path, layout):
    """vLLM itself loads this without a word."""
    case = Case("qwen3_moe", layout)
    tensors = read_tensors(outputs.output(case))
    (lost,) = [name for name in tensors if "2.mlp.experts.3.up_proj" in name and is_scale(name)]
    del tensors[lost]
    damaged = with_tensors(outputs.output(case), tmp_path / "damaged", tensors)
    (fault,) = parameters.find_faults(engine.load(damaged, case.fallbacks), damaged)
    assert fault.startswith("model.layers.2.mlp.experts.routed_experts.w13_")


@pytest.mark.parametrize("layout", QUICK_AWQ)
@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe"])
def test_misplaced_scales_in_one_block_are_caught(outputs, tmp_path, layout, name):
    case = Case(name, layout, scattered=name == "qwen2")
    output = outputs.output(case)
    tensors = read_tensors(output)
    for key in filter(is_scale, list(tensors)):
        if "layers.1." in key and "gate_proj" in key:
            tensors[key] = tensors[key.replace("gate_proj", "up_proj")].clone()
    damaged = with_tensors(output, tmp_path / "damaged", tensors)

    (fault,) = parameters.find_faults(engine.load(damaged, case.fallbacks), output)
    assert "model.layers.1.mlp." in fault
    run = engine.run(damaged, case.fallbacks)
    assert disagreement(case, run.logprobs, outputs.reference(case, run.tokens))
