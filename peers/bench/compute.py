"""The forward pass, the backward pass and the matrix product on the CPU."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from bench import texts
from bench.checkpoints import ONE_B, TWO_BLOCKS, cached_synthetic, converted
from bench.measure import AVX2_ONLY, Bench, fastest
from bench.table import Row, rate
from harness import SMOLLM2, download, load_exactly, read_config

WINDOWS, REPEATS = 4, 2
TOKENS = WINDOWS * texts.WINDOW
SHARE_OF_PEAK = 0.85


def probe_rate(bench: Bench, command: str, checkpoint: Path, *flags: object) -> float:
    sizes = ["-windows", WINDOWS, "-seq-len", texts.WINDOW, "-repeats", REPEATS]
    run = bench.process(bench.probe, command, *sizes, *flags, checkpoint)
    return json.loads(run.output)["tokens_per_second"]


def forward(bench: Bench) -> Iterator[Row]:
    """From token ids to every position's logits, on 4 windows of 512 tokens; the faster of 2."""
    yield forward_rate(bench, "1B", cached_synthetic(bench, ONE_B), at_least=1.25)
    if not bench.tiny:
        yield forward_rate(bench, "SmolLM2-135M", download(SMOLLM2), at_least=None)


def forward_rate(bench: Bench, name: str, folder: Path, at_least: float | None) -> Row:
    ours = probe_rate(bench, "forward", folder)
    model = load_exactly(folder, dtype=torch.bfloat16, attn_implementation="sdpa")
    tokens = torch.randint(model.config.vocab_size, (WINDOWS, texts.WINDOW))
    with torch.inference_mode():
        theirs = TOKENS / fastest(partial(model, tokens, use_cache=False), REPEATS)
    return rate(f"{name}, BF16", "tokens/s", ours, "transformers", theirs, at_least)


def backward(bench: Bench) -> Iterator[Row]:
    """Forward and back to the input of frozen NF4 blocks, and the gradient check's share."""
    packed = converted(bench, cached_synthetic(bench, TWO_BLOCKS), "nf4")
    ours = probe_rate(bench, "backward", packed, "-blocks", TWO_BLOCKS.layers)
    theirs = TOKENS / bitsandbytes_backward_seconds(packed)
    work = "2 NF4 blocks of 1B width, 4x512 tokens"
    yield rate(work, "tokens/s", ours, "PyTorch + bitsandbytes", theirs, at_least=1.5)

    yield gradient_check_share(bench, "1B", cached_synthetic(bench, ONE_B))
    if not bench.tiny:
        yield gradient_check_share(bench, "SmolLM2-135M", download(SMOLLM2))


def bitsandbytes_backward_seconds(packed: Path) -> float:
    # In eval mode bitsandbytes repacks its weights for inference, and no gradient passes them.
    blocks = load_exactly(packed).model.train().requires_grad_(False)
    size = WINDOWS, texts.WINDOW, read_config(packed)["hidden_size"]
    hidden = torch.randn(size, dtype=torch.bfloat16, requires_grad=True)
    output_gradient = torch.randn_like(hidden)

    def step() -> None:
        output = blocks(inputs_embeds=hidden, use_cache=False).last_hidden_state
        torch.autograd.grad(output, hidden, output_gradient)

    return fastest(step, REPEATS)


def gradient_check_share(bench: Bench, name: str, source: Path) -> Row:
    candidate, windows_file = converted(bench, source, "nf4"), bench.scratch / "windows.json"
    windows = texts.held_out(source, bench.wikitext, 1 if bench.tiny else 8)["WikiText-2"]
    seconds = {}
    for command, tokens in {"compare": windows, "check": windows[:1, :128]}.items():
        windows_file.write_text(json.dumps(tokens.tolist()))
        run = bench.process(bench.probe, command, "-fast", source, candidate, windows_file)
        seconds[command] = run.seconds
    total, baseline = sum(seconds.values()), f"without it: {seconds['compare']:.1f} s"
    work = f"{name} in NF4, default validation with the gradient check"
    return Row(work, f"{total:.1f} s", baseline, total / seconds["compare"], "the time", at_most=2)


def kernels(bench: Bench) -> Iterator[Row]:
    """A linear layer's product, against PyTorch and the cores' arithmetic on registers alone."""
    peaks = bench.go_rates("./tensor/cpu/internal/kernel", "Peak", "GFLOP/s")
    sizes = ["512x576x1536"] if bench.tiny else ["2048x4096x4096", "512x2048x8192", "512x576x1536"]
    ours = linear_rates(bench, "forward|exact", sizes)
    for label, kind, dtype in [
        ("BF16", "forward", torch.bfloat16),
        ("F32", "exact", torch.float32),
    ]:
        peak = max(value for name, value in peaks.items() if name.startswith(("F32", label)))
        for size in sizes:
            work, flops = f"{size}, {label}", ours[f"{kind}/{size}"]
            yield rate(work, "GFLOP/s", flops, "PyTorch", torch_gigaflops(size, dtype))
            yield rate(work, "GFLOP/s", flops, "peak", peak, SHARE_OF_PEAK)

    narrow = linear_rates(bench.using(AVX2_ONLY), "forward", sizes)
    for size in sizes:
        work, flops = f"{size}, BF16 on AVX2", narrow[f"forward/{size}"]
        yield rate(work, "GFLOP/s", flops, "peak", peaks["F32/avx2"], SHARE_OF_PEAK)


def linear_rates(bench: Bench, kinds: str, sizes: list[str]) -> dict[str, float]:
    pattern = f"Linear/^({kinds})$/^({'|'.join(sizes)})$"
    return bench.go_rates("./tensor/cpu", pattern, "best-GFLOP/s", "-benchtime=0.4s")


def torch_gigaflops(size: str, dtype: torch.dtype) -> float:
    rows, inputs, outputs = map(int, size.split("x"))
    x, weight = torch.randn(rows, inputs).to(dtype), torch.randn(outputs, inputs).to(dtype)
    seconds = fastest(partial(torch.nn.functional.linear, x, weight), repeats=10)
    return 2 * rows * inputs * outputs / seconds / 1e9
