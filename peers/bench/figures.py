"""The figures of requant's forward pass, as quickly as transformers can soundly compute them.

Usage: SOURCE OUTPUT NF4_CANDIDATE WINDOWS.json DTYPE DEVICE; writes OUTPUT/figures.json under the
keys of requant's report, and prints the seconds taken. The GPU bundle holds this file alone, and
gives it a dense candidate on a host without bitsandbytes.
"""

import json
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaForCausalLM

if find_spec("bitsandbytes"):
    from bitsandbytes.functional import dequantize_4bit

# On a CPU the statistics take this many logits at a time, so that temporaries stay in the caches.
SLICE_LOGITS = 2**19


def load_dense(folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    """Unpack NF4 once: bitsandbytes' products are slower, and `dequantize` unpacks twice."""
    # transformers before 4.56 knows only `torch_dtype`.
    options = {"torch_dtype": dtype, "attn_implementation": "sdpa"}
    if find_spec("accelerate"):
        model = LlamaForCausalLM.from_pretrained(folder, device_map=device, **options)
    else:
        model = LlamaForCausalLM.from_pretrained(folder, **options).to(device)
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "Linear4bit":
            linear = torch.nn.Linear(module.in_features, module.out_features, False, "meta")
            weight = dequantize_4bit(module.weight.data, module.weight.quant_state)
            linear.weight = torch.nn.Parameter(weight, requires_grad=False)
            model.set_submodule(name, linear)
    # Casting the whole model would round its rotary frequencies too.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def likeliest(scores: torch.Tensor) -> torch.Tensor:
    # On a CPU NumPy's argmax is vectorized, and PyTorch's is not.
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


def score(logits: list[torch.Tensor], targets: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield, for slices of a window: each token's KL, agreement and loss in either model."""
    rows = max(1, SLICE_LOGITS // logits[0].shape[1]) if targets.is_cpu else len(targets)
    for source, candidate, wanted in zip(*(t.split(rows) for t in (*logits, targets)), strict=True):
        p, q = (side.log_softmax(-1, dtype=torch.float32) for side in (source, candidate))
        agreement = likeliest(p) == likeliest(q)
        losses = [-side.gather(-1, wanted[:, None])[:, 0] for side in (p, q)]
        yield torch.stack([(p - q).mul_(p.exp()).sum(-1), agreement, *losses])


@torch.no_grad()
def compare(folders: list[Path], windows: torch.Tensor, dtype: torch.dtype) -> dict[str, float]:
    models = [load_dense(folder, dtype, windows.device) for folder in folders]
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
    source, output, candidate, windows_file = map(Path, sys.argv[1:-2])
    dtype, device = sys.argv[-2:]
    windows = torch.tensor(json.loads(windows_file.read_text()), device=device)
    figures = compare([source, candidate], windows, getattr(torch, dtype))
    output.mkdir()
    (output / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    start = time.perf_counter()
    main()
    print(time.perf_counter() - start)
