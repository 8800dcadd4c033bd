"""Rounding with gradients against `--fast` and the peers, on the built-in calibration text."""

import json
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file

from bench import texts, unseen
from bench.awq import SMOLLM2_360M
from bench.measure import Bench
from bench.quality import STEPS, Scores, first_blocks
from bench.score import Scorer
from bench.table import Row, speedup
from harness import ROOT, SMOLLM2, download, write_checkpoint

SMOLLM2_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
AWQ, NF4 = ["--to", "awq"], ["--to", "nf4", "--calibrated"]
PROMPTS, ANSWER_TOKENS = 240, 16


class Trial:
    """One source's outputs and their scores, which are kept between runs of the same program."""

    def __init__(self, bench: Bench, source: Path, windows: int = 6) -> None:
        self.bench, self.source = bench, source
        held_out = unseen.windows(source, download(SMOLLM2), 1 if bench.tiny else windows)
        self.scorer = Scorer(source, held_out, torch.bfloat16)

    def output(self, *flags: object) -> Path:
        program = Path(self.bench.requant.command()[0]).stat().st_mtime
        folder = texts.CACHE / "outputs" / texts.digest(program, str(self.source), flags)
        if not folder.exists():
            self.bench.command(
                "convert", self.source, folder, "--max-kl", 9, "--samples", 1, *flags
            )
        return folder

    def scores(self, *flags: object) -> Scores:
        path = self.output(*flags).with_suffix(f".{self.scorer.key}.json")
        if not path.exists():
            path.write_text(json.dumps(self.scorer(self.output(*flags))))
        scores: Scores = json.loads(path.read_text())
        return scores

    def against_fast(self, name: str, *flags: object, at_most: float = 0.7) -> Row:
        work = f"{name}, {' '.join(map(str, flags))}"
        return compare(work, self.scores(*flags), "--fast", self.scores(*flags, "--fast"), at_most)


def compare(work: str, ours: Scores, peer: str, theirs: Scores, at_most: float) -> Row:
    """The ratio is the mean of those on each text."""

    def listed(scores: Scores) -> str:
        return "; ".join(f"{kl:.4f}" for kl in scores.values())

    ratio = statistics.mean(ours[kind] / theirs[kind] for kind in ours)
    return Row(work, listed(ours), f"{peer}: {listed(theirs)}", ratio, "the KL", at_most=at_most)


def published(bench: Bench, name: str) -> Path:
    if bench.tiny:
        return first_blocks(download(SMOLLM2), bench.scratch / "cut", 1)
    return download(name)


def rounding(bench: Bench) -> Iterator[Row]:
    """SmolLM2-360M: mean KL on prose; code; chat; German, and greedy answers to 240 prompts."""
    trial = Trial(bench, published(bench, SMOLLM2_360M))
    yield trial.against_fast("360M", *AWQ)
    yield trial.against_fast("360M", *NF4)
    plain = trial.scores("--to", "nf4")  # which has bitsandbytes' own codes
    for flags in AWQ, NF4:
        yield compare(f"360M, {' '.join(flags)}", trial.scores(*flags), "bitsandbytes", plain, 0.3)
    # Prompts of one wording tend to agree or part together, at the answer's first token.
    for wordings in 1, len(unseen.WORDINGS):
        chats = unseen.as_chat(trial.source, unseen.prompts(4 if bench.tiny else PROMPTS, wordings))
        wanted = unseen.answers(trial.source, chats, ANSWER_TOKENS)
        for flags in AWQ, [*AWQ, "--fast"], [*AWQ, "--awq-stages", "none"]:
            given = unseen.answers(trial.output(*flags), chats, ANSWER_TOKENS)
            same = sum(ours == theirs for ours, theirs in zip(given, wanted, strict=True))
            work = f"360M, {' '.join(flags)}, {wordings} of each kind's wordings"
            yield Row(work, f"{same} of {len(chats)} the same", "", None, "")


def rounding_large(bench: Bench) -> Iterator[Row]:
    """Mean KL on prose; code; chat; German. SmolLM2-1.7B is calibrated on 32x512 tokens."""
    trial = Trial(bench, published(bench, SMOLLM2_1_7B), windows=4)
    yield trial.against_fast("1.7B", *AWQ, "--calibration-samples", 32)


def rounding_peer(bench: Bench) -> Iterator[Row]:
    """SmolLM2-135M against llm-compressor's AWQ, both on 32x512 tokens of the built-in text."""
    trial = Trial(bench, published(bench, SMOLLM2))
    files = sorted((ROOT / "formats/corpus/builtin").glob("*.txt"))
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    windows = texts.spread(trial.source, {"": text}, 2 if bench.tiny else 32)[""]
    data = texts.write_calibration(windows)
    peer = "llm-compressor AWQ"
    run = bench.peer("bench.compressor", trial.source, "AWQ", data, 64)
    theirs = trial.scorer(bench.output)
    for flags, at_least in ((), 4), (("--fast",), 12):
        work = " ".join(("135M, the same tokens", *flags))
        ours = bench.convert(trial.source, *AWQ, "--calibration", data, *flags)
        yield speedup(work, ours, peer, run, at_least)
        yield compare(work, trial.scorer(bench.output), peer, theirs, 0.5)
    yield compare("135M, --to awq", trial.scores(*AWQ), peer, theirs, 0.5)


def rounding_tuned(bench: Bench) -> Iterator[Row]:
    """Mean KL of SmolLM2-135M on prose; code; chat; German."""
    trial = Trial(bench, published(bench, SMOLLM2))
    yield trial.against_fast("135M", *AWQ)
    yield trial.against_fast("135M", *AWQ, "--tune", 2 if bench.tiny else STEPS, at_most=0.8)


def rounding_mixture(bench: Bench) -> Iterator[Row]:
    """Mean KL on prose; code; chat; German, of a mixture cut from SmolLM2-135M's first blocks."""
    trial = Trial(bench, as_mixture(download(SMOLLM2), 1 if bench.tiny else 6))
    flags = [*AWQ, "--calibration-samples", 32]
    yield trial.against_fast("8 experts", *flags)
    tuned = trial.scores(*flags, "--tune", 2 if bench.tiny else 100)
    yield compare("8 experts, --tune 100", tuned, "untuned", trial.scores(*flags), 1)


def as_mixture(source: Path, layers: int) -> Path:
    """Deal each MLP's channels to 8 experts, of which a token takes the 4 that it suits best."""
    experts, chosen = 8, 4
    folder = texts.CACHE / f"mixture-{layers}"
    if folder.exists():
        return folder
    tensors = {}
    for name, weight in load_file(source / "model.safetensors").items():
        if name.startswith("model.layers.") and int(name.split(".")[2]) >= layers:
            continue
        block, is_mlp, projection = name.partition("mlp.")
        if not is_mlp:
            tensors[name] = weight
            continue
        stored = {"gate_proj.weight": "w1", "down_proj.weight": "w2", "up_proj.weight": "w3"}
        block, is_down = f"{block}block_sparse_moe", "down" in projection
        # The router's weights add up to 1, so each expert's output is that many times larger.
        parts = (chosen * weight).chunk(experts, dim=1) if is_down else weight.chunk(experts)
        for i, part in enumerate(parts):
            tensors[f"{block}.experts.{i}.{stored[projection]}.weight"] = part.contiguous().clone()
        if "gate" in projection:
            tensors[f"{block}.gate.weight"] = torch.stack([part.mean(0) for part in parts])
    config = json.loads((source / "config.json").read_text())
    write_checkpoint(
        folder,
        tensors,
        config
        | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
        | {"num_hidden_layers": layers, "intermediate_size": config["intermediate_size"] // experts}
        | {"num_local_experts": experts, "num_experts_per_tok": chosen},
    )
    for path in source.glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)
    return folder
