"""auto-round with its defaults, 200 steps on batches of 8 windows, to 4 bits with zero points.

Usage: SOURCE OUTPUT CALIBRATION.jsonl GROUP_SIZE; prints the seconds taken.
"""

import json
import sys
from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import AutoTokenizer

from bench.measure import fastest
from harness import load_exactly


def tune(source: Path, output: Path, calibration: Path, group_size: int) -> None:
    rows = [json.loads(line)["input_ids"] for line in calibration.read_text().splitlines()]
    tuner = AutoRound(
        load_exactly(source),
        AutoTokenizer.from_pretrained(source),
        scheme="W4A16",
        group_size=group_size,
        sym=False,
        dataset=[torch.tensor([ids]) for ids in rows],
        nsamples=len(rows),
        seqlen=len(rows[0]),
        device_map="cuda" if torch.cuda.is_available() else "cpu",
    )
    # The model then holds its rounded weights as floats, which transformers loads with no kernel.
    tuner.quantize()[0].save_pretrained(output)


if __name__ == "__main__":
    source, output, calibration, group_size = sys.argv[1:]
    arguments = Path(source), Path(output), Path(calibration), int(group_size)
    print(fastest(lambda: tune(*arguments), repeats=1))
