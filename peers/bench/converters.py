"""The peers' streaming conversions. Usage: SOURCE OUTPUT bf16|nf4; prints the seconds taken."""

import os
import sys

import torch
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer, convert_checkpoint
from transformers import BitsAndBytesConfig, LlamaForCausalLM

from bench.measure import fastest


def to_bf16(source: str, output: str) -> None:
    converter, cores = FP8BlockDequantizer.from_pretrained(source), len(os.sched_getaffinity(0))
    convert_checkpoint(source, output, converter, max_workers=cores, device="cpu")


def to_nf4(source: str, output: str) -> None:
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    model = LlamaForCausalLM.from_pretrained(
        source, quantization_config=quantization, device_map="cpu"
    )
    model.save_pretrained(output)


if __name__ == "__main__":
    # transformers would import it while the clock runs.
    import bitsandbytes  # noqa: F401

    source, output, target = sys.argv[1:]
    print(fastest(lambda: {"bf16": to_bf16, "nf4": to_nf4}[target](source, output), repeats=1))
