"""The decoder in each vision-language model against transformers, and its outputs back in there.

CI gives every third wrapper one target. `make conformance-wrappers` runs every pairing.
"""

import functools
import json
import re

import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from families import MIXTURES
from harness import download, load_exactly, load_in_f32, read_config, read_tensors, write_checkpoint
from test_families import EVERY_PAIRING, TOKENS, convert, distance
from test_llama import NOISE, assert_close, assert_logits_match
from wrappers import WRAPPERS, with_image, write_wrapper

TARGETS = {
    "nf4": ["nf4"],
    "block": ["fp8", "--scales", "block"],
    "awq": ["awq"],
    "channel": ["fp8", "--scales", "channel"],
    "int8": ["int8"],
    "tuned": ["awq", "--tune", 8],
}
# transformers holds these under other names than it saves.
RENAMED = ["gemma3", "kimi_k25", "mistral3", "qwen2_5_vl"]
DECODER_PREFIX = re.compile(r"^((model|language_model|text_model)\.)*")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @functools.cache
    def build(name, as_in_memory=False):
        return write_wrapper(tmp_path_factory.mktemp(name), name, as_in_memory)

    return build


def load(folder, **options):
    return load_exactly(folder, AutoModelForImageTextToText, **options)


def load_dense(folder):
    return load(folder, dtype=torch.float32, attn_implementation="eager")


def decoder_gradients(model):
    """Return the decoder's gradients by their names in it, with a matrix for each expert."""
    gradients = {}
    for path, weight in model.named_parameters():
        name = DECODER_PREFIX.sub("", path)
        if weight.grad is None:
            continue
        if ".experts." not in name:
            gradients[name] = weight.grad
            continue
        experts, _, fused = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        for expert, gradient in enumerate(weight.grad):
            for part, rows in zip(parts, gradient.chunk(len(parts)), strict=True):
                gradients[f"{experts}.{expert}.{part}.weight"] = rows
    return gradients


@pytest.mark.parametrize(
    ("name", "as_in_memory"),
    [(name, False) for name in WRAPPERS] + [(name, True) for name in RENAMED],
)
def test_logits_and_gradients(llama_probe, source, tmp_path, name, as_in_memory):
    folder, tokens = source(name, as_in_memory), torch.tensor(TOKENS)
    model = load_dense(folder)
    assert_logits_match(llama_probe, folder, model, TOKENS, tmp_path / "logits")

    llama_probe("gradients", folder, windows=TOKENS, out=tmp_path / "gradients")
    got = {DECODER_PREFIX.sub("", n): g for n, g in load_file(tmp_path / "gradients").items()}
    torch.nn.functional.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:]).backward()
    for weight, gradient in decoder_gradients(model).items():
        if gradient.abs().max() >= NOISE:
            assert_close(weight, got.pop(weight), gradient)
    # The rest are unused experts, and buffers, which transformers does not train.
    buffers = {DECODER_PREFIX.sub("", path) for path, _ in model.named_buffers()}
    assert all(
        weight in buffers or gradient.abs().max() < NOISE for weight, gradient in got.items()
    )


def test_the_flat_config_of_transformers_4(llama_probe, source, tmp_path):
    config, tensors = read_config(source("qwen2_5_vl")), read_tensors(source("qwen2_5_vl"))
    text = config.pop("text_config")
    for key in "model_type", "rope_parameters", "layer_types", "rms_norm_eps":
        del text[key]
    config |= text | {"rope_scaling": {"type": "mrope", "mrope_section": [6, 5, 5]}}
    del tensors["lm_head.weight"]
    folder = write_checkpoint(tmp_path / "flat", tensors, config | {"tie_word_embeddings": True})
    assert_logits_match(llama_probe, folder, load_dense(folder), TOKENS, tmp_path / "logits")


@pytest.mark.parametrize("width", [64, 128, 192])
def test_transposed_experts_even_where_one_tensor_is_square(llama_probe, tmp_path, width):
    """Qwen3-VL's published files have this layout. transformers misreads the square ones."""
    folder = write_wrapper(tmp_path, "qwen3_vl_moe", moe_intermediate_size=width)
    tensors = read_tensors(folder)
    tensors |= {name: x.mT.contiguous() for name, x in tensors.items() if ".experts." in name}
    transposed = write_checkpoint(tmp_path / "transposed", tensors, read_config(folder))
    assert_logits_match(llama_probe, transposed, load_dense(folder), TOKENS, tmp_path / "logits")


def flags(name, target):
    """Leave experts dense where transformers cannot run them quantized."""
    wrapper = WRAPPERS[name]
    skips_experts = wrapper.needs_fused_experts or wrapper.decoder in MIXTURES and target == "nf4"
    # One dense layer shows that the skip list holds under the decoder's name in memory.
    skips = ["layers.1.self_attn.o_proj", *["experts"] * skips_experts]
    if target == "block":  # which needs 128 rows
        skips += ["self_attn"]
    return [*TARGETS[target], *(f"--skip={skip}" for skip in skips)]


@pytest.mark.parametrize(
    ("name", "target"),
    [
        (name, target)
        for i, name in enumerate(WRAPPERS)
        for j, target in enumerate(TARGETS)
        if EVERY_PAIRING or i == 3 * j
    ],
)
@torch.no_grad()
def test_output_runs_in_transformers(requant, llama_probe, source, tmp_path, name, target):
    output = tmp_path / "output"
    report = convert(requant, source(name), output, *flags(name, target))
    assert "transformers" not in report.get("not_loaded_by", [])
    assert "quantization_config" not in read_config(output)["text_config"]

    dense, model = load_dense(source(name)), load_in_f32(output, AutoModelForImageTextToText)
    for weight in model.parameters():
        if weight.dtype == torch.bfloat16:  # beside NF4, transformers casts the biases alone
            weight.data = weight.data.float()
    llama_probe("logits", output, windows=TOKENS, out=tmp_path / "logits")
    ours, tokens = load_file(tmp_path / "logits")["logits"], torch.tensor(TOKENS)
    rounding = distance(ours, dense(tokens).logits)
    assert distance(model(tokens).logits, ours) < min(0.02, rounding / 2)

    decoder = {id(weight) for weight in dense.get_decoder().parameters()}
    for path, weight in dense.named_parameters():
        assert id(weight) in decoder or torch.equal(model.get_parameter(path).float(), weight), path
    inputs = with_image(name, TOKENS[0])
    assert distance(model(**inputs).logits, dense(**inputs).logits) < 2 * rounding


@pytest.mark.parametrize("name", ["qwen3_vl_moe", *["gemma4_moe"] * EVERY_PAIRING])
def test_packed_experts_that_transformers_cannot_load(requant, source, tmp_path, name):
    output = tmp_path / "output"
    refused = requant.run("convert", source(name), output, "--to", "int8")
    assert refused.returncode == 1 and "--pack-experts" in refused.stderr
    report = convert(requant, source(name), output, "awq", "--pack-experts")
    assert report["not_loaded_by"] == ["transformers"]
    with pytest.raises(AssertionError, match="missing_keys"):
        load(output)


@pytest.mark.parametrize("name", ["gemma3", *["qwen2_5_vl"] * EVERY_PAIRING])
def test_validate_takes_either_spelling(requant, source, tmp_path, name):
    resaved = tmp_path / "resaved"
    load(source(name)).save_pretrained(resaved, save_original_format=False)
    candidate = write_checkpoint(tmp_path / "model", read_tensors(resaved), read_config(resaved))
    assert read_tensors(candidate).keys() != read_tensors(source(name)).keys()
    report = requant("validate", source(name), candidate, "--samples", 1, "--seq-len", 32)
    assert report["passed"] and report["kl_mean"] < 1e-6


def caption(folder):
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse((106, 106, 406, 406), fill="red")
    processor = AutoProcessor.from_pretrained(folder, do_image_splitting=False)
    content = [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=prompt, images=[picture], return_tensors="pt")
    answer = load(folder).generate(**inputs, max_new_tokens=24, do_sample=False)
    return processor.decode(answer[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize(
    "options", [["nf4"], ["awq"]] if EVERY_PAIRING else [["nf4", "--validate", "weights"]], ids=str
)
def test_smolvlm_still_describes_a_picture(requant, tmp_path, options):
    source, output = download("HuggingFaceTB/SmolVLM-256M-Instruct"), tmp_path / "output"
    report = requant("convert", source, output, "--to", *options)
    text = caption(output)
    print(json.dumps({"caption": text, "kl_mean": report["kl_mean"]}))
    assert "red" in text.lower() and "circ" in text.lower()


@pytest.mark.parametrize("name", [name for name in WRAPPERS if WRAPPERS[name].needs_fused_experts])
def test_a_cast_fuses_packed_experts_again(requant, source, tmp_path, name):
    packed, cast = tmp_path / "packed", tmp_path / "cast"
    convert(requant, source(name), packed, "int8", "--pack-experts")
    convert(requant, packed, cast, "bf16")
    got, want = (load_dense(folder).state_dict() for folder in (cast, source(name)))
    for key in [key for key in want if ".experts." in key]:
        assert (got[key] - want[key]).norm() < 0.02 * want[key].norm(), key
