"""A quantized output of any architecture loads whole in transformers, or the job is refused.

This takes a seeded tenth of the architectures. `make conformance-architectures` takes them all.
"""

import functools
import random

import pytest
from transformers import AutoModel, AutoModelForSequenceClassification

import architecture_sweep
from architectures import CLASSES, model_class, write_tiny_model
from harness import read_config, read_tensors, write_checkpoint
from loaded_models import (
    TOKENS,
    assert_loads_whole,
    assert_modules_fit_weights,
    is_quantized,
    load,
    load_as_on_a_gpu,
    run,
)

TARGETS = {
    "nf4": ["--to", "nf4"],
    "block": ["--to", "fp8", "--scales", "block"],
    "channel": ["--to", "fp8", "--scales", "channel"],
}
FEW_SAMPLES = ["--calibration-samples", 8]
TEXT = {"input_ids": TOKENS, "use_cache": False}
SEEDED = random.Random(0)
TENTH = [
    (model_type, SEEDED.choice(sorted(architecture_sweep.TARGETS)))
    for model_type in SEEDED.sample(sorted(CLASSES), len(CLASSES) // 10)
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return functools.cache(lambda name: write_tiny_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    started = architecture_sweep.Sweep(tmp_path_factory.mktemp("sweep"))
    yield started
    started.close()


@pytest.mark.parametrize(("model_type", "target"), TENTH)
def test_loads_whole_or_is_refused(sweep, model_type, target):
    outcome = sweep.check(model_type, [target])[target]
    if outcome.kind == architecture_sweep.NOT_BUILT:
        pytest.skip(f"no tiny {model_type} could be built")
    assert outcome.kind != architecture_sweep.BROKEN, outcome.detail


@pytest.mark.parametrize(
    ("model_type", "target", "skipped"),
    [
        *(("llava", target, "layers.1.self_attn.o_proj") for target in ("nf4", "fp8", "int8")),
        ("gpt2", "nf4", "h.1.mlp.c_fc"),
        ("phimoe", "fp8", "layers.1.block_sparse_moe"),
        ("qwen2_moe", "nf4", "experts"),
    ],
)
def test_skipped_layers_stay_dense_under_their_new_names(
    sweep, source, tmp_path, model_type, target, skipped
):
    options = {"to": target, "skip": [skipped]}
    assert not sweep.convert(source(model_type), tmp_path / "out", options)["error"]
    assert_loads_whole(*load(model_class(model_type), source(model_type)), tmp_path / "out", TEXT)


@pytest.mark.parametrize("target", TARGETS)
def test_takes_another_head_or_none(requant, source, tmp_path, target):
    output, flags = tmp_path / "out", [*TARGETS[target], "--skip", "layers.1.mlp"]
    requant("convert", source("llama"), output, *flags, "--validate", "weights")
    decoder, faults = load_as_on_a_gpu(AutoModel, output)
    assert faults == {"unexpected_keys": ["lm_head.weight"]}
    assert_modules_fit_weights(decoder, load(AutoModel, source("llama"))[0], output)
    classifier, faults = load_as_on_a_gpu(AutoModelForSequenceClassification, output)
    assert faults["missing_keys"] == ["score.weight"] and not is_quantized(classifier.score)
    assert run(load(AutoModelForSequenceClassification, output)[0], TEXT).isfinite().all()


@pytest.mark.parametrize(
    "flags",
    [
        TARGETS["nf4"],
        TARGETS["block"],
        [*TARGETS["nf4"], "--calibrated", "--tune", 2, *FEW_SAMPLES],
    ],
    ids=["nf4", "block", "tuned"],
)
def test_f32_norms_and_head_in_a_bf16_model(requant, source, tmp_path, flags):
    stored = read_tensors(source("llama"))
    stored |= {n: t.float() for n, t in stored.items() if "norm" in n or "lm_head" in n}
    mixed = write_checkpoint(tmp_path / "mixed", stored, read_config(source("llama")))
    output = tmp_path / "out"
    requant("convert", mixed, output, *flags, "--validate", "weights")
    expected, actual = (run(load(model_class("llama"), f)[0], TEXT) for f in (mixed, output))
    assert (actual - expected).norm() < 0.4 * expected.norm()
