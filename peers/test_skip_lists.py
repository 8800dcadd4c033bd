"""`validate` passes a quantization_config exactly when transformers loads the weights under it."""

import json
import random
import shutil

import pytest
import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoTokenizer, BitsAndBytesConfig

from architectures import model_class, write_tiny_model
from families import write_model
from harness import copy_tokenizer, load_exactly, read_config
from loaded_models import assert_modules_fit_weights, load, load_as_on_a_gpu
from test_architectures import TARGETS

KEYS = {"nf4": "llm_int8_skip_modules", "block": "modules_to_not_convert", "channel": "ignore"}
DENSE = "model.layers.1.mlp.down_proj"
# Entries that cover the dense layer, quantized ones or none, depending on the loader's rule.
ENTRIES = [
    DENSE,
    "layers.1.mlp.down_proj",
    "1.mlp.down",
    "model.layers.1.mlp.down",
    "model.layers.1.mlp.down_proj.weight",
    r"re:.*\.1\.mlp\.down",
    r".*\.1\.mlp\.down_proj",
    "model.layers.0.mlp.up_proj",
    "model.layers.2",
    "re:.*o_proj",
    "down_proj",
    "Linear",
]


def validate(requant, source, candidate):
    finished = requant.run("validate", source, candidate, "--validate", "weights", "--json")
    assert finished.returncode in (0, 3), finished.stderr
    return json.loads(finished.stdout)["failures"]


def with_settings(folder, copy, **settings):
    shutil.copytree(folder, copy)
    config = read_config(copy)
    config["quantization_config"] |= settings
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def loads_whole(dense, folder):
    try:
        model, faults = load_as_on_a_gpu(type(dense), folder)
        assert_modules_fit_weights(model, dense, folder)
    except Exception:
        return False
    return not faults


@pytest.mark.parametrize("target", TARGETS)
def test_the_verdict_is_that_of_transformers(requant, tmp_path, target):
    source, output = write_tiny_model(tmp_path / "source", "llama"), tmp_path / "output"
    requant("convert", source, output, *TARGETS[target], "--skip", DENSE, "--validate", "weights")
    dense, choose = load(model_class("llama"), source)[0], random.Random(target)
    lists = [
        ["lm_head", DENSE],
        [DENSE],
        *(["lm_head", *choose.sample(ENTRIES, 2)] for _ in range(5)),
    ]
    for i, entries in enumerate(lists):
        candidate = with_settings(output, tmp_path / str(i), **{KEYS[target]: entries})
        failures = validate(requant, source, candidate)
        assert (not failures) == loads_whole(dense, candidate), (entries, failures)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "bert", "qwen2_moe"])
def test_bitsandbytes_own_outputs_pass(requant, tmp_path, name):
    source = write_tiny_model(tmp_path / "source", name)
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = model_class(name).from_pretrained(source, quantization_config=settings)
    model.save_pretrained(tmp_path / "nf4")
    AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path / "nf4")
    assert not validate(requant, source, tmp_path / "nf4")


def test_a_tower_in_llm_compressors_output(requant, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    source, output = write_tiny_model(tmp_path / "source", "qwen2_5_vl"), tmp_path / "output"
    model = load(model_class("qwen2_5_vl"), source)[0]
    recipe = QuantizationModifier(
        targets="Linear", scheme="FP8_DYNAMIC", ignore=["lm_head", "re:.*visual"]
    )
    tokenizer = AutoTokenizer.from_pretrained(source)
    oneshot(model=model, processor=tokenizer, recipe=recipe)
    model.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)
    report = requant("validate", source, output, "--validate", "weights")
    assert "vLLM matches and transformers does not" in " ".join(report["notes"])
    assert load(model_class("qwen2_5_vl"), output)[1]["missing_keys"]

    renamed = with_settings(output, tmp_path / "renamed", ignore=["lm_head", "re:model.visual"])
    assert not validate(requant, source, renamed)
    assert not load(model_class("qwen2_5_vl"), renamed)[1]
    unlisted = with_settings(output, tmp_path / "unlisted", ignore=["lm_head"])
    assert "model.visual.blocks.0" in " ".join(validate(requant, source, unlisted))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_in_llm_compressors_output(requant, tmp_path, monkeypatch, family):
    monkeypatch.chdir(tmp_path)
    source, packed = write_model(tmp_path / "source", family), tmp_path / "fp8"
    ignore = ["lm_head", "re:.*gate$"]
    recipe = QuantizationModifier(targets="Linear", scheme="FP8_DYNAMIC", ignore=ignore)
    oneshot(model=str(source), recipe=recipe, output_dir=str(packed))
    copy_tokenizer(packed)
    report = requant("validate", source, packed, "--samples", 1, "--seq-len", 32)
    _, loading = type(load_exactly(source)).from_pretrained(packed, output_loading_info=True)
    assert report.get("not_loaded_by") == (["transformers"] if loading["missing_keys"] else None)
    requant("convert", packed, tmp_path / "out", "--to", "bf16", "--validate", "weights")
    load_exactly(tmp_path / "out")
