"""Write formats/safetensors/testdata/reference.safetensors with the reference library.

It holds every dtype that torch can save, and awkward names and shapes. A tensor's bytes count up
from the length of its name. Run from anywhere: python peers/goldens/container.py
"""

import math
from pathlib import Path

import torch
from safetensors.torch import save_file

GOLDEN = Path(__file__).resolve().parents[2] / "formats/safetensors/testdata/reference.safetensors"

DTYPES = [
    *["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"],
    *["float16", "bfloat16", "float32", "float64", "complex64", "float4_e2m1fn_x2"],
    *["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"],
]
SHAPES: dict[str, list[int]] = {
    "scalar": [],
    "empty": [0, 4],
    "layers.10": [1],
    "layers.2": [2, 1, 3],
    "Upper": [1],
    'quote" slash\\/ <&> \b\f\n\r\t\x01\x7f \u00e9\u2028\U0001f44d': [2],
}


def counting(name: str, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    content = (torch.arange(size) + len(name.encode())).to(torch.uint8)
    return content.view(dtype).reshape(shape)


def main() -> None:
    tensors = {name: counting(name, getattr(torch, name), [3, 2]) for name in DTYPES}
    tensors |= {name: counting(name, torch.float32, shape) for name, shape in SHAPES.items()}
    save_file(tensors, GOLDEN, metadata={"format": "pt"})
    GOLDEN.chmod(0o644)


if __name__ == "__main__":
    main()
