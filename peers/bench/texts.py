"""Windows of token ids, so that every tool calibrates and is scored on exactly the same input."""

import hashlib
import json
import sysconfig
from pathlib import Path

import torch
from tokenizers import Tokenizer

from harness import TOOLS

CACHE = TOOLS / "bench"
WINDOW = 512
CODE_MODULES = ["argparse", "calendar", "difflib", "ftplib", "inspect", "statistics", "tarfile"]


def tokenize(model: Path, text: str, length: int) -> torch.Tensor:
    """Cut a text, taken as one document, into consecutive windows."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    return torch.tensor(ids[: len(ids) // length * length]).reshape(-1, length)


def digest(*parts: object) -> str:
    """Return a short cache key."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]


def write_calibration(windows: torch.Tensor) -> Path:
    """Store windows as JSON Lines, under a name that follows their content."""
    lines = "".join(json.dumps({"input_ids": ids}) + "\n" for ids in windows.tolist())
    path = CACHE / f"calibration-{len(windows)}x{windows.shape[1]}-{digest(lines)}.jsonl"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(lines)
    return path


def wikitext_split(folder: Path, split: str) -> Path:
    if not (folder / f"{split}.txt").exists():
        raise FileNotFoundError(
            f"{folder} has no {split}.txt: set WIKITEXT to a folder with WikiText-2's valid.txt "
            "and test.txt"
        )
    return folder / f"{split}.txt"


def calibration(model: Path, wikitext: Path, count: int) -> Path:
    """Return a file with the first windows of WikiText-2's validation split."""
    text = wikitext_split(wikitext, "valid").read_text(encoding="utf-8")
    return write_calibration(tokenize(model, text, WINDOW)[:count])


def code() -> str:
    library = Path(sysconfig.get_path("stdlib"))
    return "".join((library / f"{name}.py").read_text(encoding="utf-8") for name in CODE_MODULES)


def spread(model: Path, kinds: dict[str, str], count: int) -> dict[str, torch.Tensor]:
    """Return windows spread evenly over each text."""
    whole = {kind: tokenize(model, text, WINDOW) for kind, text in kinds.items()}
    return {kind: windows[:: len(windows) // count][:count] for kind, windows in whole.items()}


def held_out(model: Path, wikitext: Path, count: int) -> dict[str, torch.Tensor]:
    """Return windows of WikiText-2's test split, and of Python's library."""
    test = wikitext_split(wikitext, "test").read_text(encoding="utf-8")
    return spread(model, {"WikiText-2": test, "code": code()}, count)
