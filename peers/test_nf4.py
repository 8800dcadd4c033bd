"""Our NF4 against bitsandbytes, and in transformers' hands."""

import pandas as pd
import pytest
import torch
from bitsandbytes.functional import QuantState, dequantize_4bit, quantize_4bit
from transformers import AutoTokenizer, BitsAndBytesConfig

from harness import (
    SAMPLE,
    SMOLLM2,
    assert_same_bits,
    copy_tokenizer,
    kl_on_passage,
    load_exactly,
    read_config,
    read_tensors,
    write_checkpoint,
)

STATE = ".quant_state.bitsandbytes__nf4"
DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
QUICK = ["--samples", 1, "--seq-len", 128]


def stored_state(tensors, name):
    parts = {key: value for key, value in tensors.items() if key.startswith(name + ".")}
    return QuantState.from_dict(parts, device=torch.device("cpu"))


def dequantize(tensors):
    """Return the packed weights of a checkpoint, as bitsandbytes decodes them."""
    names = [key.removesuffix(STATE) for key in tensors if key.endswith(STATE)]
    return {name: dequantize_4bit(tensors[name], stored_state(tensors, name)) for name in names}


def awkward_source(folder, bf16_sample, kind):
    """The sample in a dtype whose every bit is used, with a zero block and an outlier."""
    torch.manual_seed(0)
    dtype, weights = getattr(torch, DTYPES[kind]), {}
    for name, weight in read_tensors(bf16_sample).items():
        weights[name] = (weight.float() * (1 + torch.randn(weight.shape) / 256)).to(dtype)
    weights["model.layers.0.mlp.up_proj.weight"][3, 64:128] = 0
    weights["model.layers.1.mlp.up_proj.weight"][5, 7] = 3
    return write_checkpoint(folder, weights, read_config(bf16_sample) | {"dtype": DTYPES[kind]})


@pytest.mark.parametrize("double_quant", [False, True], ids=["plain", "double"])
@pytest.mark.parametrize("kind", [*DTYPES, "fp8"])
def test_codes_and_scales_are_those_of_bitsandbytes(
    requant, bf16_sample, tmp_path, kind, double_quant
):
    if kind == "fp8":
        source, dense = SAMPLE, load_exactly(SAMPLE).state_dict()
    else:
        source = awkward_source(tmp_path / "source", bf16_sample, kind)
        dense = read_tensors(source)
    flags = [f"--double-quant={double_quant}", "--validate", "weights"]
    requant("convert", source, tmp_path / "nf4", "--to", "nf4", *flags)
    ours = read_tensors(tmp_path / "nf4")
    decoded = dequantize(ours)
    assert decoded.keys() == {name for name in dense if "_proj" in name}

    for name, weight in decoded.items():
        codes, theirs = quantize_4bit(
            dense[name], blocksize=64, quant_type="nf4", compress_statistics=double_quant
        )
        assert_same_bits({name: ours[name]}, {name: codes})
        if double_quant:
            assert_nested_scales_agree(stored_state(ours, name), theirs)
        else:
            assert_same_bits({name: weight}, {name: dequantize_4bit(codes, theirs)})


def assert_nested_scales_agree(ours, theirs):
    """bitsandbytes finds a scale's code in a coarse table, which now and then is one step off."""
    assert torch.equal(ours.state2.code, theirs.state2.code)
    torch.testing.assert_close(ours.offset, theirs.offset, rtol=1e-6, atol=0)
    torch.testing.assert_close(ours.state2.absmax, theirs.state2.absmax, rtol=1e-5, atol=0)
    off = ours.absmax != theirs.absmax
    values = ours.state2.code[ours.absmax.long()], ours.state2.code[theirs.absmax.long()]
    steps = (ours.absmax.int() - theirs.absmax.int()).abs()
    assert ((steps <= 1) | ((values[0] - values[1]).abs() < 2**-14)).all()
    assert off.float().mean() < 0.03


@pytest.fixture(scope="module")
def nf4_sample(requant, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample") / "nf4"
    requant("convert", SAMPLE, folder, "--to", "nf4", *QUICK)
    return folder


def test_we_decode_nf4_as_bitsandbytes_does(requant, nf4_sample, tmp_path):
    requant("convert", nf4_sample, tmp_path / "bf16", "--to", "bf16", "--validate", "weights")
    theirs, ours = dequantize(read_tensors(nf4_sample)), read_tensors(tmp_path / "bf16")
    assert_same_bits({name: ours[name] for name in ours if "_proj" in name}, theirs)


def test_transformers_runs_the_output_unedited(nf4_sample, bf16_sample):
    assert 1e-4 < kl_on_passage(load_exactly(bf16_sample), load_exactly(nf4_sample)) < 0.02


def test_skipped_layers_load_dense_and_the_rest_packed(requant, bf16_sample, tmp_path):
    flags = ["--skip", "layers.1.mlp", "--skip", "k_proj", "--max-shard-size", "1MB"]
    requant("convert", SAMPLE, tmp_path / "out", "--to", "nf4", "--validate", "weights", *flags)
    model = load_exactly(tmp_path / "out")
    for name, weight in model.named_parameters():
        # vLLM fuses q, k and v, so they stay dense together.
        skipped = "layers.1.mlp" in name or any(f"{part}_proj" in name for part in "qkv")
        assert (weight.dtype == torch.uint8) == ("_proj" in name and not skipped), name
    assert kl_on_passage(load_exactly(bf16_sample), model) < 0.02


@pytest.mark.parametrize("double_quant", [False, True], ids=["plain", "double"])
def test_validate_passes_nf4_that_transformers_wrote(requant, bf16_sample, tmp_path, double_quant):
    quantization = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double_quant
    )
    load_exactly(bf16_sample, quantization_config=quantization).save_pretrained(tmp_path / "out")
    copy_tokenizer(tmp_path / "out")
    report = requant("validate", bf16_sample, tmp_path / "out", *QUICK)
    assert report["passed"] and report["gradient_check"]["passed"]
    assert 1e-4 < report["kl_mean"] < 0.02


def test_pandas_reads_the_error_of_each_tensor(nf4_sample, bf16_sample):
    table = pd.read_parquet(nf4_sample / "requant-tensors.parquet").set_index("name")
    dense = read_tensors(bf16_sample)
    stored = dense | dequantize(read_tensors(nf4_sample))
    assert table["elements"].to_dict() == {name: weight.numel() for name, weight in dense.items()}
    for name, weight in dense.items():
        error = stored[name].double() - weight.double()
        relative = (error.norm() / weight.double().norm()).item()
        assert table.loc[name, "relative_error"] == pytest.approx(relative, rel=1e-3), name
        assert table.loc[name, "max_error"] == pytest.approx(error.abs().max().item(), rel=1e-3)


def test_a_published_model_still_answers(requant, tmp_path):
    output = tmp_path / "out"
    report = requant("convert", SMOLLM2, output, "--to", "nf4")
    assert report["passed"] and report["gradient_check"]["passed"]

    tokenizer = AutoTokenizer.from_pretrained(output)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = load_exactly(output).generate(**prompt, max_new_tokens=12, do_sample=False)
    assert "Paris" in tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])
