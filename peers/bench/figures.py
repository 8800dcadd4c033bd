"""The figures of requant's forward pass, as quickly as transformers can soundly compute them.

Usage: SOURCE OUTPUT NF4_CANDIDATE WINDOWS.json DTYPE; writes OUTPUT/figures.json under the keys of
requant's report, and prints the seconds taken.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from transformers import LlamaForCausalLM  # noqa: F401 (or it is imported while the clock runs)

from bench.measure import fastest
from harness import load_exactly
from producers import as_linear

# The statistics take this many logits at a time, so that their temporaries stay in the caches.
SLICE_LOGITS = 2**19


def load_dense(folder: Path, dtype: torch.dtype) -> Any:
    """Unpack NF4 once: bitsandbytes' products are slower, and `dequantize` unpacks twice."""
    model = load_exactly(folder, dtype=dtype, attn_implementation="sdpa")
    for name, module in list(model.named_modules()):
        if isinstance(module, Linear4bit):
            weight = dequantize_4bit(module.weight.data, module.weight.quant_state)
            model.set_submodule(name, as_linear(weight))
    # Casting the whole model would round its rotary frequencies too.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def score(logits: list[torch.Tensor], targets: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield, for slices of a window: each token's KL, agreement and loss in either model."""
    rows = max(1, SLICE_LOGITS // logits[0].shape[1])
    for source, candidate, wanted in zip(*(t.split(rows) for t in (*logits, targets)), strict=True):
        p, q = (side.log_softmax(-1, dtype=torch.float32) for side in (source, candidate))
        # NumPy's argmax is vectorized, and PyTorch's is not.
        agreement = torch.from_numpy(p.numpy().argmax(-1) == q.numpy().argmax(-1))
        losses = [-side.gather(-1, wanted[:, None])[:, 0] for side in (p, q)]
        yield torch.stack([(p - q).mul_(p.exp()).sum(-1), agreement, *losses])


@torch.no_grad()
def compare(folders: list[Path], windows: torch.Tensor, dtype: torch.dtype) -> dict[str, float]:
    models = [load_dense(folder, dtype) for folder in folders]
    scores: list[torch.Tensor] = []
    for ids in windows:
        scores += score([m(ids[None], use_cache=False).logits[0] for m in models], ids.roll(-1))
    kl, agreement, *losses = torch.cat(scores, dim=1).double().view(-1, *windows.shape)
    # A window's last position has no next token.
    perplexities = [loss[:, :-1].mean().exp().item() for loss in losses]
    return {
        "kl_mean": kl.mean().item(),
        "kl_p99": kl.quantile(0.99).item(),
        "top1_agreement": agreement.mean().item(),
        "perplexity_source": perplexities[0],
        "perplexity_candidate": perplexities[1],
    }


def main() -> None:
    source, output, candidate, windows_file = map(Path, sys.argv[1:-1])
    windows, dtype = torch.tensor(json.loads(windows_file.read_text())), sys.argv[-1]
    figures = compare([source, candidate], windows, getattr(torch, dtype))
    output.mkdir()
    (output / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    print(fastest(main, repeats=1))
