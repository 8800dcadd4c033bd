"""Checkpoints that other tools wrote, decoded by requant and by those tools."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    FineGrainedFP8Config,
)
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.models.gemma4.modeling_gemma4 import Gemma4ClippableLinear

from harness import (
    PASSAGE,
    ROOT,
    assert_same_bits,
    copy_tokenizer,
    load_exactly,
    read_config,
    read_tensors,
    write_checkpoint,
)
from producers import GROUP, as_linear, is_linear, round_groups

WEIGHTS_ONLY = ["--validate", "weights"]
BRIEFLY = ["--samples", 1, "--seq-len", 64]


@pytest.fixture(scope="module")
def source(bf16_sample, tmp_path_factory):
    """The sample's first block, with noise so that its weights lie on no FP8 grid."""
    torch.manual_seed(0)
    tensors = {
        name: (weight * (1 + torch.randn(weight.shape) / 16)).bfloat16()
        for name, weight in read_tensors(bf16_sample).items()
        if ".layers." not in name or ".layers.0." in name
    }
    config = read_config(bf16_sample) | {"num_hidden_layers": 1}
    return write_checkpoint(tmp_path_factory.mktemp("inputs") / "source", tensors, config)


def check_decoding(requant, source, folder, expected, to="bf16"):
    """Compare every quantized weight bit for bit, and return requant's verdict on the folder."""
    copy_tokenizer(folder)  # saving a model leaves it out, and validate wants it
    dense = folder.with_name(folder.name + "-dense")
    requant("convert", folder, dense, "--to", to, *WEIGHTS_ONLY)
    ours = read_tensors(dense)
    assert ours.keys() - {"lm_head.weight"} == read_tensors(source).keys()
    assert "quantization_config" not in read_config(dense)
    assert not (dense / "hf_quant_config.json").exists()
    linears = list(filter(is_linear, ours))
    assert_same_bits({n: ours[n] for n in linears}, {n: expected[n] for n in linears})
    return requant("validate", source, folder, *WEIGHTS_ONLY)


def loaded_weights(folder):
    model = load_exactly(folder)
    model(torch.tensor([[0]]))  # the first forward pass unpacks compressed weights
    return model.state_dict()


@pytest.mark.parametrize(
    "settings",
    [{}, {"scale_fmt": "ue8m0"}, {"weight_block_size": None}],
    ids=["block", "ue8m0", "tensor"],
)
def test_fp8_of_transformers(requant, source, tmp_path, settings):
    quantization = FineGrainedFP8Config(**settings)
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=quantization))
    tensors = read_tensors(source)
    tensors |= quantize.convert({name: tensors[name] for name in filter(is_linear, tensors)})
    config = read_config(source) | {"quantization_config": quantization.to_dict()}
    folder = write_checkpoint(tmp_path / "fp8", tensors, config)
    assert not check_decoding(requant, source, folder, loaded_weights(folder))["notes"]


def int4(**arguments):
    weights = QuantizationArgs(num_bits=4, type="int", **arguments)
    return {"config_groups": {"a": QuantizationScheme(targets=["Linear"], weights=weights)}}


def preset(name):
    return {"targets": "Linear", "scheme": name}


DENSE = {"ignore": ["lm_head"]}
RECIPES = {
    "fp8-tensor": lambda: [QuantizationModifier(**preset("FP8"), **DENSE)],
    "fp8-channel": lambda: [QuantizationModifier(**preset("FP8_DYNAMIC"), **DENSE)],
    "fp8-block": lambda: [QuantizationModifier(**preset("FP8_BLOCK"), **DENSE)],
    "int4-channel": lambda: [QuantizationModifier(**int4(strategy="channel"), **DENSE)],
    "int4-gptq": lambda: [GPTQModifier(**preset("W4A16"), **DENSE)],
    "int4-awq": lambda: [AWQModifier(), QuantizationModifier(**preset("W4A16_ASYM"), **DENSE)],
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_llm_compressor(requant, source, tmp_path, monkeypatch, recipe):
    # Its AWQ pins memory even where there is no GPU.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    model, tokenizer = load_exactly(source), AutoTokenizer.from_pretrained(source)
    text = DataLoader([{"input_ids": torch.tensor(tokenizer(PASSAGE).input_ids)}])
    oneshot(model=model, processor=tokenizer, dataset=text, recipe=RECIPES[recipe]())
    folder = tmp_path / recipe
    model.save_pretrained(folder, save_compressed=True)
    notes = " ".join(check_decoding(requant, source, folder, loaded_weights(folder))["notes"])
    assert ("held to no bound" in notes) == recipe.startswith("int4")
    assert ("scales folded" in notes) == recipe.endswith("awq")


def test_bitsandbytes(requant, source, tmp_path):
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = load_exactly(source, quantization_config=settings)
    model.save_pretrained(tmp_path / "nf4")
    expected = {
        name: dequantize_4bit(weight.data, weight.quant_state)
        for name, weight in model.named_parameters()
        if is_linear(name)
    }
    assert not check_decoding(requant, source, tmp_path / "nf4", expected)["notes"]


@pytest.fixture
def autoawq():
    """AutoAWQ's GEMM module, without the packages around it, which no longer import."""
    before = set(sys.modules)
    for name in ("awq", "awq.modules", "awq.modules.linear"):
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(Path(sys.prefix, "autoawq", *name.split(".")))]
    yield importlib.import_module("awq.modules.linear.gemm")
    for name in set(sys.modules) - before:
        if name.partition(".")[0] == "awq":
            del sys.modules[name]


def test_autoawq_and_repacking(requant, source, autoawq, tmp_path):
    stored, expected = read_tensors(source), {}
    for name in filter(is_linear, list(stored)):
        weight = stored.pop(name)
        rounded, scales, zeros = round_groups(weight, torch.arange(weight.shape[1]) // GROUP)
        layer = autoawq.WQLinear_GEMM.from_linear(
            as_linear(rounded), 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )
        parts = layer.qweight, layer.qzeros, layer.scales
        expected[name] = autoawq.dequantize_gemm(*parts, 4, GROUP).T.contiguous()
        stored |= layer.state_dict(prefix=name.removesuffix("weight"))
    quantization = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
    config = read_config(source) | {"dtype": "float16", "quantization_config": quantization}
    folder = write_checkpoint(tmp_path / "gemm", stored, config)
    check_decoding(requant, source, folder, expected, to="f16")

    packed, back = tmp_path / "packed", tmp_path / "back"
    requant("convert", folder, packed, "--to", "awq", "--layout=compressed-tensors", *WEIGHTS_ONLY)
    loaded = loaded_weights(packed)
    assert_same_bits({name: loaded[name] for name in expected}, expected)
    requant("convert", packed, back, "--to", "awq", "--layout=gemm", *WEIGHTS_ONLY)
    assert_same_bits(read_tensors(back), stored)


MISTRAL_NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"},
    **{f"mlp.{x}_proj": f"feed_forward.w{i}" for i, x in enumerate(["gate", "down", "up"], 1)},
}


def test_mistrals_own_format(requant, source, tmp_path):
    native = {}
    for name, weight in read_tensors(source).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.view(-1, 2, 32, 256).transpose(1, 2).reshape(weight.shape)
        for theirs, mistrals in MISTRAL_NAMES.items():
            name = name.replace(theirs, mistrals)
        native[name] = weight
    params = {"dim": 256, "hidden_dim": 768, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2}
    params |= {"vocab_size": 2048, "norm_eps": 1e-6, "rope_theta": 1e4, "tied_embeddings": True}
    folder, output = tmp_path / "native", tmp_path / "output"
    folder.mkdir()
    save_file(native, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(params))
    requant("convert", folder, output, "--to", "bf16", *WEIGHTS_ONLY)
    assert_same_bits(read_tensors(output), read_tensors(source))
    tokens = torch.arange(16)[None]
    assert torch.equal(load_exactly(output)(tokens).logits, load_exactly(source)(tokens).logits)
    requant("convert", folder, tmp_path / "nf4", "--to", "nf4", *WEIGHTS_ONLY)
    load_exactly(tmp_path / "nf4")


def produce(tool, source, folder, **variables):
    """Run a tool of producers.py, and return the files of weights that it expects."""
    command = [sys.executable, ROOT / "peers" / "producers.py", tool, source, folder]
    subprocess.run(command, env=os.environ | variables, check=True)
    return list(folder.glob("*.expected"))


@pytest.mark.parametrize(("tool", "count"), [("gptqmodel", 2), ("modelopt", 3)])
def test_tools_that_need_a_process(requant, source, tmp_path, tool, count):
    installed = Path(sys.prefix) / tool
    assert installed.exists(), f"{tool} is not installed in {installed}"
    results = produce(tool, source, tmp_path, PYTHONPATH=str(installed))
    assert len(results) == count
    for result in results:
        to = "f16" if tool == "gptqmodel" else "bf16"
        check_decoding(requant, source, result.with_suffix(""), load_file(result), to)


def test_auto_round(requant, source, tmp_path):
    """Its exports in each packing, with one layer in smaller groups and one left dense."""
    results = produce("auto_round", source, tmp_path)
    assert len(results) == 4
    for result in results:
        folder, dense = result.with_suffix(""), result.with_suffix(".dense")
        requant("convert", folder, dense, "--to", "f32", *WEIGHTS_ONLY)
        ours = load_exactly(dense).state_dict()
        for name, expected in load_file(result).items():
            # The expected weights are rounded to BF16, and a wrong step is ten times this.
            assert (ours[name] - expected).norm() < 0.03 * expected.norm(), (folder.name, name)
        requant("validate", source, folder, *WEIGHTS_ONLY)
    repacked = tmp_path / "repacked"
    requant("convert", tmp_path / "default", repacked, "--to", "awq", *WEIGHTS_ONLY)
    ours = loaded_weights(repacked)
    for name, expected in load_file(tmp_path / "default.expected").items():
        assert (ours[name] - expected).norm() < 0.03 * expected.norm(), name


@pytest.mark.parametrize("layout", ["zip", "legacy", "sharded"])
def test_pytorch_pickles(requant, source, tmp_path, layout):
    """A tied head and strided weights give the very output that safetensors do."""
    weights = load_exactly(source).state_dict()
    for name in filter(is_linear, weights):
        weights[name] = weights[name].T.contiguous().T if "mlp" in name else weights[name]
    folder = write_checkpoint(tmp_path / "pickled", {}, read_config(source))
    (folder / "model.safetensors").unlink()
    homes = dict.fromkeys(weights, "pytorch_model.bin")
    if layout == "sharded":
        homes = {name: f"pytorch_model-0000{1 + ('mlp' in name)}-of-00002.bin" for name in weights}
        index = {"metadata": {}, "weight_map": homes}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    for file in set(homes.values()):
        shard = {name: weight for name, weight in weights.items() if homes[name] == file}
        torch.save(shard, folder / file, _use_new_zipfile_serialization=layout != "legacy")
    load_exactly(folder)
    for name, origin in {"got": folder, "want": source}.items():
        requant("convert", origin, tmp_path / name, "--to", "nf4", *BRIEFLY)
    assert_same_bits(read_tensors(tmp_path / "got"), read_tensors(tmp_path / "want"))
    assert not list((tmp_path / "got").glob("pytorch_model*"))
    load_exactly(tmp_path / "got")


TARGETS = {
    "bf16": ["bf16"],
    "fp8-block": ["fp8"],
    "fp8-channel": ["fp8", "--scales", "channel"],
    "nf4": ["nf4"],
    "nf4-calibrated": ["nf4", "--calibrated", "--calibration-samples", 2],
    "awq": ["awq", "--calibration-samples", 2],
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("loader", [AutoModel, AutoModelForCausalLM])
@torch.no_grad()
def test_names_without_the_prefix(requant, source, tmp_path, loader, target):
    """As a base model without any head, and as a causal one whose head is tied."""
    config, is_headless = read_config(source), loader is AutoModel
    if is_headless:
        config |= {"architectures": ["LlamaModel"], "tie_word_embeddings": False}
    tensors = {name.removeprefix("model."): x for name, x in read_tensors(source).items()}
    folder, output = write_checkpoint(tmp_path / "bare", tensors, config), tmp_path / "output"
    report = requant(
        "convert", folder, output, "--to", *TARGETS[target], "--skip", "o_proj", *BRIEFLY
    )
    assert ("hidden_states" in report) == is_headless and report["gradient_check"]["passed"]
    states = []
    for path in folder, output:
        model, loading = loader.from_pretrained(path, output_loading_info=True, device_map="cpu")
        assert not any(loading.values()), loading
        states.append(model(torch.arange(2, 50)[None])[0].float())
    assert (states[1] - states[0]).norm() < 0.2 * states[0].norm()


def test_infinite_clipping_bounds(requant, source, tmp_path):
    """Gemma 4's towers keep them as buffers beside their linear layers."""
    settings = SimpleNamespace(use_clipped_linears=True)
    buffers = dict(Gemma4ClippableLinear(settings, 8, 8).named_buffers(prefix="tower.proj"))
    assert buffers and all(bound.isinf() for bound in buffers.values())
    folder = write_checkpoint(
        tmp_path / "bounded", read_tensors(source) | buffers, read_config(source)
    )
    for target in "f16", "fp8", "nf4":
        requant("convert", folder, tmp_path / target, "--to", target, *WEIGHTS_ONLY)
        written = read_tensors(tmp_path / target)
        assert all(written[name] == bound for name, bound in buffers.items())
    requant("validate", folder, tmp_path / "nf4", *WEIGHTS_ONLY)
