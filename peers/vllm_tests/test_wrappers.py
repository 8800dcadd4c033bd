"""vLLM must load a wrapper's output with its towers, and score a text as transformers does."""

import json

import pytest
import torch
from transformers import AutoModelForImageTextToText

from families import MIXTURES
from harness import load_in_f32, read_config, read_tensors, write_checkpoint
from vllm_tests import engine, parameters
from vllm_tests.outputs import LAYOUTS, QUANTIZED, Case, disagreement
from wrappers import WRAPPERS, write_wrapper

pytest.importorskip("torchvision", reason="`make conformance-wrappers` installs it")

# vLLM knows Kimi K2.5 only by its publisher's class, and the other two have not been tried.
NAMES = sorted(WRAPPERS.keys() - {"kimi_k25", "gemma4_unified", "muse_glimmer"})


def write_source(folder, name):
    # With as many key heads as heads, block FP8 fits every layer.
    source = write_wrapper(folder / "saved", name, num_key_value_heads=4)
    # vLLM takes SigLIP only under the names that were published, which transformers 5 shortens.
    tower = "vision_tower.vision_model." if name == "gemma3" else "vision_tower."
    tensors = {n.replace("vision_tower.", tower): x for n, x in read_tensors(source).items()}
    return write_checkpoint(folder / "model", tensors, read_config(source))


def convert(outputs, name, layout):
    """Return an output with one dense layer, and a case that needs the same kernels."""
    wrapper, source = WRAPPERS[name], outputs.folder / name / "model"
    if not source.exists():
        write_source(source.parent, name)
    is_mixture = wrapper.decoder in MIXTURES or wrapper.needs_fused_experts
    options = ("--skip=layers.1.self_attn.o_proj", *["--pack-experts"] * is_mixture)
    case = Case("qwen3_moe" if is_mixture else "llama", layout, options=options)
    return outputs.convert(source, f"{name}-{layout}", case.flags), case


@pytest.mark.parametrize("layout", QUANTIZED)
@pytest.mark.parametrize("name", NAMES)
def test_every_parameter_is_loaded(outputs, name, layout):
    """A tower that the skip list misses would have scales, which no tensor fills."""
    output, case = convert(outputs, name, layout)
    if (name, layout) == ("mistral3", "block"):
        assert json.loads((output / "requant-report.json").read_text())["not_loaded_by"] == ["vLLM"]
        with pytest.raises(ValueError, match="weight_scale"):
            engine.load(output, case.fallbacks)
        return
    weights = parameters.weights_of(engine.load(output, case.fallbacks))
    assert any("vis" in path for path in weights)
    assert [path for path, x in weights.items() if x.data.view(torch.uint8).eq(255).all()] == []


@pytest.mark.parametrize("name", ["gemma3", "mistral3", "qwen2_5_vl", "qwen3_vl"])
@torch.no_grad()
def test_text_gets_the_perplexity_of_transformers(outputs, name):
    output, case = convert(outputs, name, "awq")
    run = engine.run(output, case.fallbacks, language_model_only=True)
    ids = torch.tensor(run.tokens)
    # This version of transformers leaves the scales of a decoder that it renames in BF16.
    dense = outputs.convert(output, f"{name}-as-f32", LAYOUTS["f32"])
    logits = load_in_f32(dense, AutoModelForImageTextToText)(ids[None]).logits[0]
    logprobs = logits[:-1].log_softmax(-1).gather(1, ids[1:, None]).flatten()
    assert disagreement(case, run.logprobs, logprobs) == []
