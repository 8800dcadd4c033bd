"""llm-compressor's 4-bit methods: asymmetric W4A16, as its own examples configure them.

Usage: SOURCE OUTPUT METHOD CALIBRATION.jsonl GROUP_SIZE; prints the seconds taken.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier

from bench.measure import fastest
from harness import load_exactly


def recipe(method: str, group_size: int) -> list[Any]:
    """A method names its steps: AWQ scales, and GPTQ rounds."""
    steps = method.split("+")
    weights = {
        "num_bits": 4,
        "type": "int",
        "symmetric": False,
        "strategy": "group",
        "group_size": group_size,
        "observer": "memoryless_minmax",
    }
    rounding = (GPTQModifier if "GPTQ" in steps else QuantizationModifier)(
        config_groups={"linears": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]
    )
    return [AWQModifier(duo_scaling="both"), rounding] if "AWQ" in steps else [rounding]


def compress(source: Path, output: Path, method: str, calibration: Path, group_size: int) -> None:
    if not torch.accelerator.is_available():
        # Its AWQ pins cached activations, which raises where there is no device to pin them for.
        torch.Tensor.pin_memory = lambda tensor: tensor
    rows = [json.loads(line)["input_ids"] for line in calibration.read_text().splitlines()]
    batches = torch.utils.data.DataLoader([{"input_ids": torch.tensor(ids)} for ids in rows])
    model = load_exactly(source)
    oneshot(model=model, recipe=recipe(method, group_size), dataset=batches)
    model.save_pretrained(output, save_compressed=True)


if __name__ == "__main__":
    source, output, method, calibration, group_size = sys.argv[1:]
    arguments = Path(source), Path(output), method, Path(calibration), int(group_size)
    print(fastest(lambda: compress(*arguments), repeats=1))
