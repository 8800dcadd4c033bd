"""Quantizes a tiny model of each architecture with default options, and loads it in transformers.

Each output must load whole and compute what its source does, or the job must be refused with a
reason that is true of the model.
"""

import argparse
import gc
import json
import shutil
import subprocess
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping

from architectures import CLASSES, model_class, write_tiny_model
from harness import build_probe, read_tensors
from loaded_models import CODES, assert_loads_whole, find_inputs, load

TARGETS = {
    "nf4": {"to": "nf4"},
    "fp8": {"to": "fp8"},
    "fp8-channel": {"to": "fp8", "scales": "channel"},
    "int8": {"to": "int8"},
}
RUNS, LOADS, DENSE_EXPERTS = "runs", "loads, not run", "experts stay dense"
REFUSED, BROKEN, NOT_BUILT = "refused", "broken", "not built"


def has_stacked_experts(model: Any) -> bool:
    return any(
        ".experts." in name and weight.ndim == 3 for name, weight in model.named_parameters()
    )


def has_no_plain_layer(model: Any) -> bool:
    """Say whether no module in a numbered block is exactly nn.Linear."""
    paths = [path for path, module in model.named_modules() if type(module) is nn.Linear]
    return not any(part.isdigit() for path in paths for part in path.split(".")[:-1])


def init_fails_without_weights(model: Any) -> bool:
    with torch.device("meta"):
        twin = type(model)._from_config(model.config)
    for module in twin.modules():
        module._is_hf_initialized = False
        if type(module) is nn.Linear:
            del module.weight
    try:
        twin.initialize_weights()
    except AttributeError:
        return True
    return False


def regroups_tensors(model: Any) -> bool:
    return any(hasattr(rule, "operations") for rule in get_model_conversion_mapping(model))


# Words of each refusal, and what must then be true of the dense model.
REASONS: dict[str, Callable[[Any], bool]] = {
    "cannot run a mixture's experts as NF4": has_stacked_experts,
    "runs gpt-oss's experts": has_stacked_experts,
    "does not load the fused experts": has_stacked_experts,
    "runs gpt-oss's experts in this format": has_stacked_experts,
    "is tied to another weight": lambda model: any(
        ".layers." in name for name in model.all_tied_weights_keys
    ),
    "only when they are dense": has_stacked_experts,
    "there is nothing to quantize": has_no_plain_layer,
    "can be quantized; for example": has_no_plain_layer,
    "its _init_weights reads": init_fails_without_weights,
    "_scale in F32": lambda model: any(
        part in "weight_scale" for part in model._keep_in_fp32_modules_strict
    ),
    "CTRL's positions": lambda model: hasattr(model.base_model, "pos_encoding"),
    "is split or joined": regroups_tensors,
    "int8 needs a multiple of 4": lambda model: any(
        layer.in_features % 4 for layer in model.modules() if isinstance(layer, nn.Linear)
    ),
}


@dataclass(frozen=True)
class Outcome:
    kind: str
    detail: str = ""


class Sweep:
    """Keeps the tiny sources in a folder, and converts them in one process."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        program, pipe = build_probe("convert", folder), subprocess.PIPE
        self.probe = subprocess.Popen([program], stdin=pipe, stdout=pipe, text=True)

    def close(self) -> None:
        self.probe.communicate()

    def source(self, model_type: str) -> Path:
        folder = self.folder / "sources" / model_type
        is_whole = (folder / "tokenizer.json").exists()
        return folder if is_whole else write_tiny_model(folder, model_type)

    def convert(self, source: Path, output: Path, options: dict[str, Any]) -> dict[str, str]:
        request = {"source": str(source), "output": str(output), "validate": "weights"} | options
        assert self.probe.stdin and self.probe.stdout
        print(json.dumps(request), file=self.probe.stdin, flush=True)
        return dict(json.loads(self.probe.stdout.readline()))

    def check(self, model_type: str, targets: list[str]) -> dict[str, Outcome]:
        try:
            source = self.source(model_type)
            dense, usual = load(model_class(model_type), source)
        except Exception as error:
            return dict.fromkeys(targets, Outcome(NOT_BUILT, repr(error)[:300]))
        if 4 * len(usual.get("missing_keys", [])) > len(dense.state_dict()):
            return dict.fromkeys(
                targets, Outcome(NOT_BUILT, "transformers cannot load its own file")
            )
        inputs, output, outcomes = find_inputs(dense), self.folder / "output", {}
        for target in targets:
            shutil.rmtree(output, ignore_errors=True)
            answer = self.convert(source, output, TARGETS[target])
            if answer["error"]:
                outcomes[target] = judge_error(answer, dense)
                continue
            try:
                assert_loads_whole(dense, usual, output, inputs)
                outcomes[target] = Outcome(success(dense, output, has_run=inputs is not None))
            except Exception:
                outcomes[target] = Outcome(BROKEN, traceback.format_exc(limit=-2)[-900:])
        return outcomes


def judge_error(answer: dict[str, str], dense: Any) -> Outcome:
    is_true = any(words in answer["error"] and holds(dense) for words, holds in REASONS.items())
    return Outcome(
        REFUSED if is_true and answer["error_type"] == "Refused" else BROKEN, answer["error"]
    )


def success(dense: Any, output: Path, has_run: bool) -> str:
    if has_stacked_experts(dense):
        stored = read_tensors(output).items()
        if not any(".experts." in name and tensor.dtype in CODES for name, tensor in stored):
            return DENSE_EXPERTS
    return RUNS if has_run else LOADS


def needs_run(result: dict[str, str] | None) -> bool:
    return result is None or result["kind"] == BROKEN


def print_counts(results: dict[str, dict[str, Any]]) -> None:
    kinds = RUNS, LOADS, DENSE_EXPERTS, REFUSED, BROKEN, NOT_BUILT
    print("| Target |", " | ".join(kinds), "|\n|", "--- | " * (len(kinds) + 1))
    for target in TARGETS:
        counts = Counter(each[target]["kind"] for each in results.values() if target in each)
        print(f"| {target} |", " | ".join(str(counts[kind]) for kind in kinds), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the sources and results.json")
    parser.add_argument("model_types", nargs="*", default=sorted(CLASSES))
    parser.add_argument("--resume", action="store_true", help="run only what is broken or missing")
    parser.add_argument("--target", action="append", choices=TARGETS, help="all by default")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    # Most of what is allocated is imported code, which no collection frees.
    gc.set_threshold(200_000)

    arguments.folder.mkdir(parents=True, exist_ok=True)
    saved, sweep = arguments.folder / "results.json", Sweep(arguments.folder.resolve())
    results = json.loads(saved.read_text()) if arguments.resume else {}
    for model_type in arguments.model_types:
        known = results.setdefault(model_type, {})
        targets = [name for name in arguments.target or TARGETS if needs_run(known.get(name))]
        for target, outcome in sweep.check(model_type, targets).items() if targets else []:
            known[target] = asdict(outcome)
            if outcome.kind == BROKEN:
                print(f"{model_type}, {target}: {outcome.detail}", flush=True)
            saved.write_text(json.dumps(results))
    sweep.close()
    print_counts(results)
    sys.exit(any(each["kind"] == BROKEN for known in results.values() for each in known.values()))


if __name__ == "__main__":
    main()
