"""Embedding and reward models: judged by their hidden states, and loaded back into transformers."""

import json

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from families import FAMILIES, SMALL, write_filled
from harness import load_in_f32, read_config, read_tensors, write_checkpoint
from test_families import TOKENS
from wrappers import wrapper_config

# With fewer of these short windows, tuning can overfit and keep none of its steps.
TUNED = ["awq", "--calibration-samples", 384, "--tune", 90]
CASES = [
    ("qwen3", AutoModel, TUNED),
    ("llama", AutoModelForSequenceClassification, ["nf4"]),
    ("qwen2", AutoModelForTokenClassification, ["int8"]),
    ("qwen3_moe", AutoModelForSequenceClassification, ["fp8"]),
    ("gemma3", AutoModelForSequenceClassification, TUNED),
    ("qwen3_vl", AutoModel, ["nf4"]),
]


def write(folder, name, kind):
    if name in FAMILIES:
        config = AutoConfig.for_model(name, **SMALL | FAMILIES[name])
    else:
        config = wrapper_config(name)
    config.num_labels, config.get_text_config().pad_token_id = 8, 0
    return write_filled(folder, kind.from_config(config, dtype=torch.bfloat16))


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    """The flags that validate on TOKENS."""
    text = tmp_path_factory.mktemp("text") / "tokens.jsonl"
    text.write_text(json.dumps({"input_ids": TOKENS[0]}))
    return ["--text", text, "--samples", 1, "--seq-len", len(TOKENS[0])]


@torch.no_grad()
def run(folder, kind):
    """Return the last hidden states, and the scores of every token if there is a head."""
    model = load_in_f32(folder, kind)
    states = model(torch.tensor(TOKENS), output_hidden_states=True).hidden_states[-1][0]
    return states, None if kind is AutoModel else model.score(states)


def error_over_spread(got, want):
    return ((got - want).norm() / (want - want.mean(0)).norm()).item()


@pytest.mark.parametrize(("name", "kind", "flags"), CASES)
def test_output_is_as_close_as_the_report_says(requant, checks, tmp_path, name, kind, flags):
    source, output = write(tmp_path, name, kind), tmp_path / "output"
    requant("convert", source, output, "--to", *flags, *checks)
    report = json.loads((output / "requant-report.json").read_text())
    assert report["kl_mean"] is None and report["gradient_check"]["passed"]
    if flags is TUNED:
        assert any(layer["tuning"]["kept_step"] > 0 for layer in report["calibration"]["layers"])

    (states, scores), (source_states, source_scores) = run(output, kind), run(source, kind)
    error = report["hidden_states"]["output_error"]
    # We round decoded weights to BF16, which adds a little to the error of int8.
    assert error == pytest.approx(error_over_spread(states, source_states), rel=0.1, abs=0.005)
    if scores is not None:
        assert read_tensors(output)["score.weight"].equal(read_tensors(source)["score.weight"])
        assert error_over_spread(scores, source_scores) < 1.5 * error


def test_a_planted_fault_fails_the_gate(requant, checks, tmp_path):
    source = write(tmp_path, "qwen3", AutoModelForSequenceClassification)
    tensors = read_tensors(source)
    tensors["model.norm.weight"] = tensors["model.norm.weight"].roll(1)
    candidate = write_checkpoint(tmp_path / "candidate", tensors, read_config(source))
    finished = requant.run("validate", source, candidate, *checks, "--json")
    assert finished.returncode == 3, finished.stderr
    assert "final hidden states" in " ".join(json.loads(finished.stdout)["failures"])
