"""Mean KL from a source model, with both sides loaded and run by transformers."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from bench.texts import CACHE, digest
from harness import kl_divergence, load_exactly


class Scorer:
    """Scores candidates against one source, whose last hidden states are computed once."""

    def __init__(
        self, source: Path, texts: dict[str, torch.Tensor], dtype: torch.dtype = torch.float32
    ) -> None:
        self.texts, self.dtype = texts, dtype
        self.key = digest(str(source), dtype, [windows.tolist() for windows in texts.values()])
        path = CACHE / f"reference-{self.key}.safetensors"
        if not path.exists():
            self.write_reference(source, path)
        self.reference = load_file(path)

    @torch.no_grad()
    def write_reference(self, source: Path, path: Path) -> None:
        model = load_exactly(source, dtype=self.dtype)
        reference = {"head": model.lm_head.weight}
        for kind, windows in self.texts.items():
            reference[kind] = torch.cat([model.model(ids[None])[0] for ids in windows])
        partial = path.with_suffix(".partial")
        save_file(reference, partial)
        partial.rename(path)

    @torch.no_grad()
    def __call__(self, candidate: Path) -> dict[str, float]:
        """Return the mean KL on each kind of text."""
        model = load_exactly(candidate, dtype=self.dtype)
        scores = {}
        for kind, windows in self.texts.items():
            scores[kind] = sum(
                kl_divergence(hidden @ self.reference["head"].T, model(ids[None]).logits[0])
                for ids, hidden in zip(windows, self.reference[kind], strict=True)
            ) / len(windows)
        return scores
