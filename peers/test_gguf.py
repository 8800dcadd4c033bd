"""Our GGUF files in llama.cpp's own programs, against their sources in transformers."""

import json
import os
import subprocess

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from harness import SAMPLE, TOOLS, VALIDATION_TEXT, copy_tokenizer, kl_divergence, load_exactly

PROGRAMS = os.environ.get("LLAMA_CPP", TOOLS / "llama.cpp-9222" / "bin")
WINDOW = 64
BRIEFLY = ["--samples", 1, "--seq-len", 16]
SIZES = {"vocab_size": 2080, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
AWKWARD_TEXT = (
    "I'M sure they'll pay  1234567 for it,\tor $0.50!\r\n\n\n   def f(x):  # naïve Привет 世界 🙂\n"
    "<|eos|> <|im_end|>x<|bos|>  "
)


def llama(program, model, *arguments):
    command = [f"{PROGRAMS}/llama-{program}", "--model", model, *arguments]
    finished = subprocess.run(
        [str(word) for word in command], stdin=subprocess.DEVNULL, capture_output=True
    )
    assert finished.returncode == 0, finished.stderr.decode(errors="replace")
    return finished.stdout.decode()


def convert(requant, source, output, kind):
    report = requant("convert", source, output, "--to", "gguf", "--type", kind, *BRIEFLY)
    assert json.loads((output / "requant-report.json").read_text())["verified"] == "forward", report
    return output / "model.gguf"


def assert_same_ids(source, gguf):
    text, path = AWKWARD_TEXT + VALIDATION_TEXT.read_text()[:4000], gguf.with_name("text.txt")
    path.write_bytes(text.encode())
    ids = json.loads(
        llama("tokenize", gguf, "--file", path, "--ids", "--no-escape", "--log-disable")
    )
    assert ids == AutoTokenizer.from_pretrained(source)(text).input_ids


@torch.no_grad()
def kl_in_llama_cpp(source, gguf):
    """llama-perplexity saves a window's tokens, and 16-bit logits for its second half."""
    saved = gguf.with_name("logits.bin")
    options = ["--ctx-size", WINDOW, "--batch-size", WINDOW, "--chunks", 1, "--threads", 1]
    llama("perplexity", gguf, "--file", VALIDATION_TEXT, "--save-all-logits", saved, *options)
    content = saved.read_bytes()
    _, vocabulary, _, *tokens = np.frombuffer(content, np.int32, 3 + WINDOW, offset=8).tolist()
    row = np.dtype([("scale", "<f4"), ("least", "<f4"), ("codes", "<u2", vocabulary)])
    rows = np.frombuffer(content, row, offset=8 + 4 * (3 + WINDOW))
    got = torch.tensor(rows["codes"] * rows["scale"][:, None])
    want = load_exactly(source, dtype=torch.float32)(torch.tensor([tokens])).logits[0]
    want = want[WINDOW // 2 : -1]
    # The file cuts logits off at 16 below the largest.
    return kl_divergence(want.clamp(min=want.amax(-1, keepdim=True) - 16), got)


def write_source(folder, family, **settings):
    """The weights are large enough that a wrong row order or RoPE changes the output."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | HEADS | settings, eos_token_id=1)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    model.save_pretrained(folder)
    copy_tokenizer(folder)
    return folder


@pytest.mark.parametrize("kind", ["BF16", "F16"])
def test_sample(requant, bf16_sample, tmp_path, kind):
    gguf = convert(requant, SAMPLE, tmp_path / "out", kind)
    assert_same_ids(SAMPLE, gguf)
    assert kl_in_llama_cpp(bf16_sample, gguf) < 1e-3


def test_smollm2_predicts_alike_and_answers_a_chat(requant, smollm2, tmp_path):
    gguf = convert(requant, smollm2, tmp_path / "out", "BF16")
    assert_same_ids(smollm2, gguf)
    assert kl_in_llama_cpp(smollm2, gguf) < 1e-3
    chat = ["--jinja", "--single-turn", "--prompt", "What is the capital of France?"]
    options = ["--temp", 0, "--predict", 40, "--ctx-size", 256, "--threads", 1, "--special"]
    answer = llama("completion", gguf, *chat, *options)
    assert "<|im_start|>assistant\nThe capital of France is Paris.<|im_end|>" in answer


def scaling(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}


SHORT = {"original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, **scaling("linear")}),
        ("llama", scaling("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
        ("mistral", {"sliding_window": None, "head_dim": 32}),
        ("qwen2", {"max_position_embeddings": 128, **scaling("yarn", **SHORT)}),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    ],
)
def test_families_and_rope_scaling(requant, tmp_path, family, settings):
    source = write_source(tmp_path / "source", family, **settings)
    gguf = convert(requant, source, tmp_path / "out", "F16")
    assert_same_ids(source, gguf)
    assert kl_in_llama_cpp(source, gguf) < 1e-4


def as_llama3(tokenizer):
    tokenizer["model"]["ignore_merges"] = True
    del tokenizer["model"]["merges"][1000:]  # so that whole words matter
    tokenizer["post_processor"]["single"].insert(0, {"SpecialToken": {"id": "b", "type_id": 0}})
    tokenizer["post_processor"]["special_tokens"]["b"] = {"id": "b", "ids": [0], "tokens": ["b"]}


def as_smollm(tokenizer):
    steps = tokenizer["pre_tokenizer"]["pretokenizers"]
    steps[0], steps[1]["use_regex"] = {"type": "Digits", "individual_digits": True}, True
    added = tokenizer["added_tokens"]
    added.append(added[0] | {"id": 2048, "content": "they", "special": False})


@pytest.mark.parametrize("edit", [as_llama3, as_smollm])
def test_other_tokenizers(requant, tmp_path, edit):
    source = write_source(tmp_path / "source", "llama")
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    edit(tokenizer)
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert_same_ids(source, convert(requant, source, tmp_path / "out", "F16"))
