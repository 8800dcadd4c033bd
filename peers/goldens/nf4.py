"""Records what bitsandbytes makes of some weights on a CPU, for the tests of package quant.

    python peers/goldens/nf4.py quant/testdata/bitsandbytes.json

For a larger comparison, add --blocks 100000, write to another file, and run

    go test ./quant -run Bitsandbytes -golden FILE
"""

import argparse
import base64
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import bitsandbytes
import torch
from bitsandbytes import functional

BLOCK = 64
NESTED_BLOCK = 256
DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def raw(tensor: torch.Tensor) -> bytes:
    return tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()


def encoded(tensor: torch.Tensor) -> str:
    return base64.b64encode(raw(tensor)).decode()


def near_boundaries(blocks: int) -> torch.Tensor:
    """Values within two ulps of a boundary, where division and reciprocal differ."""
    codebook = functional.get_4bit_type("nf4", device="cpu")
    boundaries = (codebook[:-1] + codebook[1:]) / 2
    absmax = torch.rand(blocks, 1) + 0.01
    values = boundaries[torch.randint(len(boundaries), (blocks, BLOCK))] * absmax
    nudges = torch.randint(-2, 3, values.shape, dtype=torch.int32)
    values = (values.view(torch.int32) + nudges).view(torch.float32)
    values[:, :1] = absmax
    return values.flatten()


def weights(blocks: int) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Yields each case's name, its values and whether to quantize twice."""
    count = blocks * BLOCK
    yield "normal", (torch.randn(count) * 0.02).bfloat16(), False
    yield "odd count", torch.randn(count + 37).half(), False
    yield "boundaries", near_boundaries(blocks), False
    for index, block in enumerate(near_boundaries(8).split(BLOCK)):
        yield f"boundaries in short block {index}", block[:-1], False
    yield "zeros", torch.zeros(BLOCK + 5), False
    magnitudes = torch.tensor([1e-44, 3e-39, 1e-38, 2e-38, 8e37, 2e-40]).view(-1, 1)
    extremes = (torch.rand(len(magnitudes), BLOCK) * 8 - 4) * magnitudes
    yield "extreme magnitudes", extremes.flatten()[:-9], False
    tailed = torch.randn((NESTED_BLOCK + blocks) * BLOCK + 3) ** 3 * 0.02
    tailed[BLOCK : 2 * BLOCK] = 0
    yield "double quantization", tailed.bfloat16(), True


def record(name: str, values: torch.Tensor, nested: bool) -> dict[str, object]:
    codes, state = functional.quantize_4bit(
        values, blocksize=BLOCK, compress_statistics=nested, quant_type="nf4"
    )
    decoded = functional.dequantize_4bit(codes, state)
    case: dict[str, object] = {
        "name": name,
        "dtype": DTYPE_NAMES[values.dtype],
        "values": encoded(values),
        "codes": encoded(codes),
        "codebook": encoded(state.code),
        "absmax": encoded(state.absmax),
        "decodedSHA256": hashlib.sha256(raw(decoded)).hexdigest(),
    }
    if nested:
        case["nestedAbsmax"] = encoded(state.state2.absmax)
        case["nestedCodebook"] = encoded(state.state2.code)
        case["offset"] = float(state.offset)
    return case


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--blocks", type=int, default=8, help="blocks in each of the larger cases")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    cases = [record(*weight) for weight in weights(arguments.blocks)]
    golden = {"bitsandbytes": bitsandbytes.__version__, "cases": cases}
    arguments.output.write_text(json.dumps(golden, indent=1) + "\n")


if __name__ == "__main__":
    main()
