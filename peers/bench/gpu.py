"""The CUDA back end against PyTorch on the same GPU."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from bench import texts
from bench.checkpoints import EIGHT_B, scratch_synthetic
from bench.compute import TOKENS, WINDOWS
from bench.measure import Bench, fastest, output_of
from bench.table import Row, rate
from harness import ROOT, load_exactly

# The device works behind the host, so each timing covers a queue of calls and one wait.
QUEUED_CALLS = 20


def gpu(bench: Bench) -> Iterator[Row]:
    """Blocks are resident on the GPU on both sides. The GPU bundle times whole jobs."""
    if not torch.cuda.is_available():
        print("PyTorch sees no GPU here, so nothing in this section was measured.")
        return
    output_of(["make", "-C", ROOT, "cuda"])
    bench = bench.using({"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")})
    gpu_name = torch.cuda.get_device_name()

    [ours] = bench.go_rates("./model", "Block/8B/bf16/forward", "tokens/s", "-tags=cuda").values()
    work = f"{gpu_name}: forward pass of one 8B block, BF16, 4x512 tokens"
    yield rate(work, "tokens/s", ours, "transformers SDPA", block_rate(bench), at_least=1)

    rates = bench.go_rates("./cuda", "Suite/^(AdamW|Copy)$", "GB/s", "-tags=cuda")
    bandwidth = max(rates["Copy"], copy_bandwidth())
    yield rate(f"{gpu_name}: AdamW", "GB/s", rates["AdamW"], "plain copy", bandwidth, at_least=0.8)


def seconds_per_call(call: Callable[[], object]) -> float:
    def queue() -> None:
        for _ in range(QUEUED_CALLS):
            call()
        torch.cuda.synchronize()

    return fastest(queue, repeats=3) / QUEUED_CALLS


@torch.inference_mode()
def block_rate(bench: Bench) -> float:
    folder = scratch_synthetic(bench, replace(EIGHT_B, layers=1))
    model = load_exactly(folder, device_map="cuda", attn_implementation="sdpa").model
    hidden = model.embed_tokens(torch.randint(2048, (WINDOWS, texts.WINDOW), device=model.device))
    angles = model.rotary_emb(hidden, torch.arange(texts.WINDOW, device=model.device)[None])
    return TOKENS / seconds_per_call(lambda: model.layers[0](hidden, position_embeddings=angles))


def copy_bandwidth() -> float:
    source, copy = torch.zeros(2, 2**27, device="cuda")
    return 2 * source.nbytes / seconds_per_call(lambda: copy.copy_(source)) / 1e9
