"""The tokenizer against Hugging Face's."""

import json
import os
import random
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from tokenizers import Tokenizer

from bench import texts
from bench.checkpoints import cached
from bench.measure import Bench, fastest
from bench.table import Row, against_time
from goldens.tokenizer import assemble, kinds
from harness import SAMPLE, SMOLLM2, build_probe, download

GENERATED_TOKENS = 150_000
REPEATS = 3


def tokenizer(bench: Bench) -> Iterator[Row]:
    """On WikiText-2's test split, with equal ids. The peer spreads rows over the cores."""
    probe = build_probe("tokenize", bench.scratch)
    text = texts.wikitext_split(bench.wikitext, "test").read_text(encoding="utf-8")
    text = text[:20_000] if bench.tiny else text
    paths = {"SmolLM2": published_tokenizer(bench), "150,000 tokens": large_tokenizer(bench)}
    folder = bench.scratch / "tokenizer"
    folder.mkdir(exist_ok=True)
    for name, original in paths.items():
        path = Path(shutil.copyfile(original, folder / "tokenizer.json"))
        for form, rows in {"one document": [text], "rows": text.splitlines()}.items():
            repeats = range(1 if bench.tiny else REPEATS)
            loads, encodings = zip(*(both_sides(probe, path, rows) for _ in repeats), strict=True)
            timings = {f"encoding {len(text.encode()) / 1e6:.1f} MB as {form}": encodings}
            if len(rows) == 1:
                timings = {"loading": loads} | timings
            for work, pairs in timings.items():
                ours, theirs = map(min, zip(*pairs, strict=True))
                yield against_time(f"{name}, {work}", ours, "tokenizers", theirs)


def both_sides(probe: Path, path: Path, rows: list[str]) -> list[tuple[float, float]]:
    """Return our seconds and theirs to load, and then to encode with no word yet remembered."""
    output = subprocess.check_output([probe, path.parent], input=json.dumps(rows), text=True)
    ours = json.loads(output)
    loaded, encoded = [], []
    load_seconds = fastest(lambda: loaded.append(Tokenizer.from_file(str(path))), repeats=1)
    with patch.dict(os.environ, TOKENIZERS_PARALLELISM="true"):
        encode_seconds = fastest(
            lambda: encoded.extend(loaded[0].encode_batch_fast(rows, add_special_tokens=False)), 1
        )
    if [ids or [] for ids in ours["ids"]] != [encoding.ids for encoding in encoded]:
        raise RuntimeError(f"our ids and those of tokenizers differ for {path}")
    return [(ours["load_seconds"], load_seconds), (ours["encode_seconds"], encode_seconds)]


def published_tokenizer(bench: Bench) -> Path:
    return (SAMPLE if bench.tiny else download(SMOLLM2)) / "tokenizer.json"


def large_tokenizer(bench: Bench) -> Path:
    """Return one of Qwen's kind and size: a trained tokenizer, and random merges of its tokens."""
    base = published_tokenizer(bench)

    def write(path: Path) -> Path:
        model = json.loads(base.read_text(encoding="utf-8"))["model"]
        vocabulary, rng = model["vocab"], random.Random(0)
        merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
        common = ["".join(pair) for pair in merges[:4000]]
        while len(vocabulary) < GENERATED_TOKENS:
            left, right = rng.choices(common, k=2)
            if left + right not in vocabulary:
                vocabulary[left + right] = len(vocabulary)
                merges.append([left, right])
        described = assemble(kinds()["qwen"], {"bytes": model | {"merges": merges}})
        # Saving it through the library gives the layout of a published file.
        Tokenizer.from_str(described).save(str(path))
        return path

    return cached(bench, f"tokenizer-{texts.digest(str(base), GENERATED_TOKENS)}.json", write)
