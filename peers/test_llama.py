"""Each family's forward pass, gradients and validation figures against transformers in F32."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from cases import CASES
from goldens.llama import TOKENS, load, stored_gradients, write_case
from harness import SAMPLE, read_config, read_tensors, write_checkpoint

TOLERANCE = 1e-4
NOISE = 1e-7
TEXT = """The harbour froze in the winter of that year, and for six weeks the mail came over the ice
on sledges. By March the town had built a second lighthouse, 31 metres tall, from the stone of the
fort. Engineers who visited it later wrote that the lamp could be seen from the far side of the bay,
although the keeper, who had once been a schoolteacher, complained that it used too much oil. In
1902 the railway reached the coast and most of the trade moved inland. What remains today is a small
museum, open on weekdays, which holds the keeper's diaries, a model of the fort and several maps."""


@pytest.fixture(scope="module")
def dense_sample(tmp_path_factory):
    """The FP8 sample, decoded here to BF16 so that transformers can load it on a CPU."""
    weights = read_tensors(SAMPLE)
    for name in [name for name in weights if name.endswith("_scale_inv")]:
        scale = weights.pop(name).repeat_interleave(128, 0).repeat_interleave(128, 1)
        owner = name.removesuffix("_scale_inv")
        rows, columns = weights[owner].shape
        weights[owner] = (weights[owner].float() * scale[:rows, :columns]).bfloat16()
    config = read_config(SAMPLE)
    del config["quantization_config"]
    return write_checkpoint(tmp_path_factory.mktemp("dense") / "model", weights, config)


@pytest.fixture(scope="module")
def rounded_sample(dense_sample, tmp_path_factory):
    """The sample with its linear weights rounded to 15 levels a row."""
    weights = read_tensors(dense_sample)
    for name, weight in weights.items():
        if "_proj" in name:
            step = weight.abs().amax(1, keepdim=True) / 7
            weights[name] = (weight / step).round() * step
    folder = tmp_path_factory.mktemp("rounded") / "model"
    return write_checkpoint(folder, weights, read_config(dense_sample))


def text_windows(folder, count, length):
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT * 8).ids
    return torch.tensor(ids[: count * length]).reshape(count, length).tolist()


def assert_close(name, got, want):
    assert got.shape == want.shape, name
    error = (got - want).abs().max() / want.abs().max()
    assert error <= TOLERANCE, f"{name}: off by {error:.2g} of the largest value"


def assert_logits_match(probe, folder, model, windows, out):
    probe("logits", folder, windows=windows, out=out)
    with torch.no_grad():
        assert_close("logits", load_file(out)["logits"], model(torch.tensor(windows)).logits)


def assert_gradients_match(probe, folder, model, windows, out):
    result = probe("gradients", folder, windows=windows, out=out)
    tokens = torch.tensor(windows)
    # The loss alone is taken in F64. Over a large vocabulary, PyTorch's F32 softmax is off by
    # enough to move its own gradients by more than the tolerance.
    logits = model(tokens).logits[:, :-1].double()
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    assert result["loss"] == pytest.approx(loss.item(), rel=TOLERANCE)
    got, want = load_file(out), stored_gradients(model)
    assert got.keys() == want.keys()
    for name, gradient in want.items():
        # Unused experts get none, and a router whose one weight is normalized only rounding noise.
        if gradient.abs().max() < NOISE:
            assert got[name].abs().max() < NOISE, name
        else:
            assert_close(name, got[name], gradient)


@pytest.mark.parametrize("case", CASES)
def test_each_family_rope_kind_and_spelling(llama_probe, tmp_path, case):
    folder = tmp_path / "model"
    folder.mkdir()
    write_case(folder, case)
    windows = [TOKENS * 4, TOKENS[::-1] * 4]
    assert_logits_match(llama_probe, folder, load(folder), windows, tmp_path / "logits")
    assert_gradients_match(llama_probe, folder, load(folder), windows, tmp_path / "gradients")


def test_fp8_sample(llama_probe, dense_sample, tmp_path):
    model = load(dense_sample)
    long, short = text_windows(SAMPLE, 2, 512), text_windows(SAMPLE, 2, 128)
    assert_logits_match(llama_probe, SAMPLE, model, long, tmp_path / "logits")
    assert_gradients_match(llama_probe, SAMPLE, model, short, tmp_path / "grads")


def test_smollm2(llama_probe, smollm2, tmp_path):
    model = load(smollm2)
    long, short = text_windows(smollm2, 1, 512), text_windows(smollm2, 1, 64)
    assert_logits_match(llama_probe, smollm2, model, long, tmp_path / "logits")
    assert_gradients_match(llama_probe, smollm2, model, short, tmp_path / "grads")


def run_blocks(folder, tokens):
    """Return a model's output, and each block's input and output."""
    model, inputs, outputs = load(folder), [], []

    def observe(_block, arguments, output):
        inputs.append(arguments[0])
        outputs.append(output)

    for block in model.model.layers:
        block.register_forward_hook(observe)
    return model(tokens, labels=tokens), inputs, outputs


@torch.no_grad()
def test_comparison_figures(llama_probe, dense_sample, rounded_sample):
    windows = text_windows(SAMPLE, 5, 100)
    source, _, source_states = run_blocks(dense_sample, torch.tensor(windows))
    candidate, _, candidate_states = run_blocks(rounded_sample, torch.tensor(windows))
    p, q = source.logits.double().log_softmax(-1), candidate.logits.double().log_softmax(-1)
    kl = (p.exp() * (p - q)).sum(-1).numpy()
    layer_errors = [
        ((got - want).norm(dim=-1) / want.norm(dim=-1)).square().mean().sqrt().item()
        for got, want in zip(candidate_states, source_states, strict=True)
    ]

    agreements = (p.argmax(-1) == q.argmax(-1)).double().numpy()
    targets = torch.tensor(windows)[:, 1:, None]
    losses = [-side[:, :-1].gather(-1, targets).squeeze(-1).numpy() for side in (p, q)]

    def standard_error(values):
        return values.mean(1).std(ddof=1) / np.sqrt(len(values))

    source_error, candidate_error = (np.exp(x.mean()) * standard_error(x) for x in losses)

    result = llama_probe("compare", SAMPLE, rounded_sample, windows=windows)
    histogram = result.pop("kl_histogram")
    counts, _ = np.histogram(kl, [-np.inf, *histogram["edges"]])
    assert [histogram["below"], *histogram["counts"]] == pytest.approx(counts, abs=1)
    assert result.pop("layer_errors") == pytest.approx(layer_errors, rel=TOLERANCE)
    assert result == pytest.approx(
        {
            "tokens": 500,
            "windows": 5,
            "kl_mean": kl.mean(),
            "kl_standard_error": standard_error(kl),
            "kl_p99": np.quantile(kl, 0.99),
            "kl_max": kl.max(),
            "top1_agreement": agreements.mean(),
            "top1_standard_error": standard_error(agreements),
            "perplexity_source_standard_error": source_error,
            "perplexity_candidate_standard_error": candidate_error,
            "perplexity_source": source.loss.exp().item(),
            "perplexity_candidate": candidate.loss.exp().item(),
        },
        rel=1e-3,
    )


def test_gradient_check_figures(llama_probe, dense_sample, rounded_sample):
    windows = text_windows(SAMPLE, 1, 128)
    gradients = []
    for folder in (dense_sample, rounded_sample):
        output, inputs, _ = run_blocks(folder, torch.tensor(windows))
        gradients.append(torch.stack(torch.autograd.grad(output.loss, inputs)).flatten(1).double())
    cosines = torch.cosine_similarity(*gradients).tolist()

    result = llama_probe("check", SAMPLE, rounded_sample, windows=windows)
    assert result["passed"]
    assert [block["cosine"] for block in result["blocks"]] == pytest.approx(cosines, abs=1e-5)
    assert result["adapter_loss"][0] == pytest.approx(output.loss.item(), rel=TOLERANCE)
    assert result["adapter_loss"][-1] < result["adapter_loss"][0]
