"""A quantized output of any architecture loads whole in transformers, or the job is refused.

`make conformance-architectures` runs this on every text architecture in transformers.
"""

import functools
import os
import re
import shlex

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from transformers import AutoModel, AutoModelForSequenceClassification
from transformers.integrations.finegrained_fp8 import FP8Linear
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from architectures import CLASSES, model_class, write_tiny_model
from harness import read_config, read_tensors, write_checkpoint

TARGETS = {
    "nf4": ["--to", "nf4"],
    "block": ["--to", "fp8", "--scales", "block"],
    "channel": ["--to", "fp8", "--scales", "channel"],
}
# These must convert. Each has modules that transformers renames, or that are stored under no name.
CONVERTED = [
    ("qwen2_5_vl", "nf4"),
    ("qwen2_5_vl", "block"),
    ("qwen2_5_vl", "channel"),
    ("gpt_oss", "block"),
    ("granitemoe", "block"),
    ("phimoe", "channel"),
    ("llama4_text", "block"),
]
REFUSED = [("llama4_text", "nf4"), ("llama4_text", "channel")]
FEW_SAMPLES = ["--calibration-samples", 8]
EVERY = [(name, target) for name in CLASSES for target in TARGETS]
TOKENS = torch.arange(5, 29)[None]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return functools.cache(lambda name: write_tiny_model(tmp_path_factory.mktemp(name), name))


def convert(requant, source, output, flags):
    """Convert, adding the --skip flags that refusals advise. Return the last refusal, if any."""
    for _ in range(3):
        finished = requant.run("convert", source, output, *flags, "--validate", "weights")
        if finished.returncode == 0:
            return None
        assert finished.returncode == 1 and not output.exists(), finished.stdout + finished.stderr
        advised = re.findall(r"--skip '[^']+'", finished.stderr)
        if not advised:
            return finished.stderr
        flags = [*flags, *shlex.split(" ".join(advised))]
    raise AssertionError(f"the advice does not help: {finished.stderr}")


def load(kind, folder):
    model, loading = kind.from_pretrained(folder, output_loading_info=True, device_map="cpu")
    return model.eval(), {fault: sorted(names) for fault, names in loading.items() if names}


def load_as_on_a_gpu(kind, folder):
    """Without a GPU transformers expands block FP8 as it loads, and never reads the skip list."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
        return load(kind, folder)


def is_quantized(module):
    return isinstance(module, Linear4bit | FP8Linear) or hasattr(module, "quantization_scheme")


@torch.no_grad()
def assert_modules_fit_weights(model, dense, output):
    """As many modules are quantized as weights are, and all others hold the source's values."""
    codes = torch.uint8, torch.float8_e4m3fn
    packed = [name for name, tensor in read_tensors(output).items() if tensor.dtype in codes]
    packs_experts = any(".experts." in name for name in packed)
    quantized = {name for name, module in model.named_modules() if is_quantized(module)}
    assert len(quantized) == sum(n.endswith(".weight") and ".experts." not in n for n in packed) > 0
    for name, expected in dense.named_parameters():
        actual = model.get_parameter(name)
        if name.removesuffix(".weight") in quantized:
            assert actual.dtype in codes, name
        elif not (packs_experts and ".experts." in name):
            assert torch.equal(actual.float(), expected.float()), name


@torch.no_grad()
def round_as_nf4(dense, model):
    """Give a source its output's NF4 weights, whose error some random models would amplify."""
    for name, layer in model.named_modules():
        if isinstance(layer, Linear4bit):
            weight = dense.get_submodule(name).weight
            decoded = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            assert (decoded - weight).norm() <= 0.12 * weight.norm(), name
            weight.copy_(decoded)


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS, use_cache=False).logits.float()


def assert_loads_whole(name, source, output):
    kind = model_class(name)
    dense, usual = load(kind, source)
    model, faults = load_as_on_a_gpu(kind, output)
    assert faults == usual
    assert_modules_fit_weights(model, dense, output)
    round_as_nf4(dense, model)
    try:
        expected = logits(dense)
    except Exception as error:
        pytest.skip(f"it loads, but the tiny {name} does not run on text alone: {error!r}")
    # Some random models amplify the rounding of FP8 activations. Unrelated logits are 1.4 apart.
    assert (logits(load(kind, output)[0]) - expected).norm() < 0.6 * expected.norm()


@pytest.mark.parametrize(("name", "target"), CONVERTED)
def test_loads_whole(requant, source, tmp_path, name, target):
    # One skipped layer shows that the list holds under the decoder's prefix in transformers.
    flags = [*TARGETS[target], "--skip", "model.layers.1.self_attn.o_proj"]
    assert convert(requant, source(name), tmp_path / "out", flags) is None
    assert_loads_whole(name, source(name), tmp_path / "out")


@pytest.mark.parametrize(("name", "target"), REFUSED)
def test_is_refused_with_a_target_that_loads(requant, source, tmp_path, name, target):
    refusal = convert(requant, source(name), tmp_path / "out", TARGETS[target])
    assert name in refusal and " ".join(TARGETS["block"]) in refusal


@pytest.mark.parametrize("target", TARGETS)
def test_takes_another_head_or_none(requant, source, tmp_path, target):
    output, flags = tmp_path / "out", [*TARGETS[target], "--skip", "layers.1.mlp"]
    assert convert(requant, source("llama"), output, flags) is None
    decoder, faults = load_as_on_a_gpu(AutoModel, output)
    assert faults == {"unexpected_keys": ["lm_head.weight"]}
    assert_modules_fit_weights(decoder, load(AutoModel, source("llama"))[0], output)
    classifier, faults = load_as_on_a_gpu(AutoModelForSequenceClassification, output)
    assert faults["missing_keys"] == ["score.weight"] and not is_quantized(classifier.score)
    assert logits(load(AutoModelForSequenceClassification, output)[0]).isfinite().all()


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
    assert convert(requant, mixed, tmp_path / "out", flags) is None
    expected, actual = (logits(load(model_class("llama"), f)[0]) for f in (mixed, tmp_path / "out"))
    assert (actual - expected).norm() < 0.4 * expected.norm()


if os.environ.get("ALL_ARCHITECTURES"):

    @pytest.mark.parametrize(("name", "target"), EVERY)
    def test_loads_whole_or_is_refused(requant, source, tmp_path, name, target):
        try:
            folder = source(name)
        except Exception as error:
            pytest.skip(f"no tiny {name} could be built: {error!r}")
        if refusal := convert(requant, folder, tmp_path / "out", TARGETS[target]):
            assert re.search("--to |--scales channel", refusal), refusal
        else:
            assert_loads_whole(name, folder, tmp_path / "out")
