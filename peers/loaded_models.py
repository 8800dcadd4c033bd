"""Loads a quantized output of any architecture in transformers, and holds it to its source."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from harness import read_config, read_tensors

Faults = dict[str, list[str]]
Inputs = dict[str, Any]

TOKENS = torch.arange(5, 29)[None]
CODES = torch.uint8, torch.float8_e4m3fn, torch.int32
# NF4 moves a matrix of normal weights by 0.09 of its norm, and FP8 by 0.03.
MOST_WEIGHT_ERROR = 0.13
# With the same weights, only the order of BF16 sums differs. Unrelated outputs are 1.4 apart.
MOST_OUTPUT_ERROR = 0.1


def load(kind: Any, folder: Path) -> tuple[Any, Faults]:
    torch.manual_seed(0)
    model, loading = kind.from_pretrained(folder, output_loading_info=True, device_map="cpu")
    return model.eval(), {fault: sorted(names) for fault, names in loading.items() if names}


def load_as_on_a_gpu(kind: Any, folder: Path) -> tuple[Any, Faults]:
    """Without a GPU transformers expands block FP8 as it loads, and never reads the skip list."""
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        return load(kind, folder)


def is_quantized(module: Any) -> bool:
    return isinstance(module, Linear4bit | FP8Linear) or hasattr(module, "quantization_scheme")


@torch.no_grad()
def assert_modules_fit_weights(model: Any, dense: Any, output: Path) -> None:
    """Each quantized module holds codes, and every other parameter the source's values."""
    packed = [name for name, tensor in read_tensors(output).items() if tensor.dtype in CODES]
    packs_experts = any(".experts." in name for name in packed)
    assert packed, "nothing is quantized"
    is_expanded = read_config(output)["quantization_config"].get("dequantize")
    for name, expected in dense.named_parameters():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if is_quantized(module) and attribute == "weight" or isinstance(module, FP8Experts):
            codes = getattr(
                module, "weight_packed" if hasattr(module, "weight_packed") else attribute
            )
            assert is_expanded or codes.dtype in CODES, f"{name} is dense in a quantized module"
        elif not (packs_experts and path.endswith(".experts")):
            actual = model.get_parameter(name)
            assert torch.equal(actual.float(), expected.float()), f"{name} is not the source's"


def candidate_inputs(model: Any) -> Iterator[Inputs]:
    """Yield inputs that a model might take: text, a picture or sound, alone and together."""
    config, generator = model.config, torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(1, *shape, generator=generator).to(model.dtype)

    def setting(default: Any, *keys: str) -> Any:
        configs = [config, *(getattr(config, key, None) for key in config.sub_configs)]
        values = (getattr(each, key, None) for each in configs for key in keys)
        return next((value for value in values if value), default)

    size = setting(64, "image_size")
    picture = setting(3, "num_channels"), *((size, size) if isinstance(size, int) else size)
    bins = setting(80, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    frames = 2 * setting(32, "max_source_positions")
    media: list[Inputs] = [
        {"pixel_values": noise(*picture)},
        {"pixel_values": noise(setting(2, "num_frames"), *picture)},
        {"input_values": noise(4000)},
        {"input_features": noise(bins, frames)},
        {"input_features": noise(frames, bins)},
    ]
    text = {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}
    taken = inspect.signature(model.forward).parameters
    decoder = {"decoder_input_ids": TOKENS} if "decoder_input_ids" in taken else {}
    uncached = {"use_cache": False} if "use_cache" in taken else {}
    for inputs in [text, *media, *(text | medium for medium in media)]:
        if taken.keys() >= inputs.keys() - {"attention_mask"}:
            yield inputs | decoder | uncached


@torch.no_grad()
def run(model: Any, inputs: Inputs) -> torch.Tensor:
    """Return a model's logits, or else its hidden states or its first output."""
    torch.manual_seed(0)  # some models draw masks even in evaluation
    outputs = model(**inputs)
    named = (getattr(outputs, key, None) for key in ("logits", "last_hidden_state", "text_embeds"))
    first = next((output for output in named if output is not None), outputs[0])
    # Some models rule tokens out with the lowest float.
    return first.float().clamp(-1e4, 1e4)


def find_inputs(model: Any) -> Inputs | None:
    """Return inputs on which a dense model runs, if any of the usual ones do."""
    for inputs in candidate_inputs(model):
        try:
            outputs = run(model, inputs)
        except Exception:
            continue
        if outputs.isfinite().all() and outputs.any():
            return inputs
    return None


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm().clamp(1e-20))


@torch.no_grad()
def decoded_weights(model: Any, dense: Any) -> dict[str, torch.Tensor]:
    """Return the floats that a loaded output computes with, under the dense model's names."""
    for module in model.modules():
        # compressed-tensors would round the activations to FP8.
        module.quantization_enabled = False
        # This kernel of bitsandbytes rounds the scales to BF16, and takes only some shapes.
        module.support_avx512bf16_for_cpu = False
    quantizer = getattr(model, "hf_quantizer", None)
    if hasattr(quantizer, "compressor") and not model.hf_quantizer.quantization_config.dequantize:
        model.hf_quantizer.compressor.decompress_model(model)
    weights = {}
    for name, _ in dense.named_parameters():
        weights[name] = weight = model.get_parameter(name)
        if hasattr(weight, "quant_state"):
            decoded = dequantize_4bit(weight.data, weight.quant_state)
            is_conv1d = isinstance(dense.get_submodule(name.rpartition(".")[0]), Conv1D)
            weights[name] = decoded.T if is_conv1d else decoded
    return weights


@torch.no_grad()
def assert_loads_whole(dense: Any, usual: Faults, output: Path, inputs: Inputs | None) -> None:
    """Every weight must be close to the source's, and so must the outputs if there are inputs.

    Some random models amplify rounding errors, so the source is run with the output's weights.
    """
    model, faults = load_as_on_a_gpu(type(dense), output)
    assert faults == usual, faults
    assert_modules_fit_weights(model, dense, output)
    if read_config(output)["quantization_config"]["quant_method"] == "fp8":
        model, faults = load(type(dense), output)
        assert faults == usual, faults
    decoded = decoded_weights(model, dense)
    originals = {name: weight.data for name, weight in dense.named_parameters()}
    for name, original in originals.items():
        error = relative_error(decoded[name], original)
        assert error <= MOST_WEIGHT_ERROR, f"{name} is off by {error:.2f}"
    if inputs is None:
        return
    try:
        for name, weight in dense.named_parameters():
            weight.data = decoded[name].data.to(weight.dtype).clone()
        error = relative_error(run(model, inputs), run(dense, inputs))
        assert error <= MOST_OUTPUT_ERROR, f"the outputs are off by {error:.2f}"
    finally:
        for name, weight in dense.named_parameters():
            weight.data = originals[name]
