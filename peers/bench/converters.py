"""The peers' streaming conversions, each of which imports its tools before the clock starts.

Usage: SOURCE OUTPUT bf16|fp8|nf4|nf4-by-tensor; prints the seconds taken.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from bench.measure import fastest

Job = Callable[[], object]
CORES = len(os.sched_getaffinity(0))


def to_bf16(source: Path, output: Path) -> Job:
    from compressed_tensors.entrypoints.convert import FP8BlockDequantizer, convert_checkpoint

    def job() -> None:
        converter = FP8BlockDequantizer.from_pretrained(source)
        # Where blocks are short, it makes views that it then cannot save.
        process = converter.process
        converter.process = lambda tensors: {n: t.contiguous() for n, t in process(tensors).items()}
        convert_checkpoint(source, output, converter, max_workers=CORES, device="cpu")

    return job


def to_fp8(source: Path, output: Path) -> Job:
    from llmcompressor import model_free_ptq

    options = {"ignore": ["model.embed_tokens"], "max_workers": CORES, "device": "cpu"}
    return lambda: model_free_ptq(source, output, scheme="FP8_BLOCK", **options)


def to_nf4(source: Path, output: Path) -> Job:
    import bitsandbytes  # noqa: F401
    from transformers import BitsAndBytesConfig, LlamaForCausalLM

    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    options = {"quantization_config": quantization, "device_map": "cpu"}
    return lambda: LlamaForCausalLM.from_pretrained(source, **options).save_pretrained(output)


def to_nf4_by_tensor(source: Path, output: Path) -> Job:
    """bitsandbytes alone, since transformers packs neither a lone weight nor routed experts."""
    from bench.stored import nf4

    def job() -> None:
        output.mkdir()
        for shard in source.glob("*.safetensors"):
            tensors = load_file(shard)
            for name in list(tensors):
                module = name.removesuffix(".weight")
                if module.endswith(("_proj", ".w1", ".w2", ".w3")):
                    tensors |= {f"{module}.{part}": t for part, t in nf4(tensors[name]).items()}
            save_file(tensors, output / shard.name)

    return job


if __name__ == "__main__":
    source, output, target = sys.argv[1:]
    jobs = {"bf16": to_bf16, "fp8": to_fp8, "nf4": to_nf4, "nf4-by-tensor": to_nf4_by_tensor}
    print(fastest(jobs[target](Path(source), Path(output)), repeats=1))
