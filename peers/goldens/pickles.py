"""Writes formats/pytorch/testdata: one state dict in torch.save's formats, and as safetensors."""

import collections
from pathlib import Path

import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).resolve().parents[2] / "formats" / "pytorch" / "testdata"


def state_dict() -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    tensors = torch.nn.Linear(3, 2).state_dict()  # an OrderedDict with _metadata
    shared = torch.randn(4, 6).bfloat16()
    marked = torch.nn.Parameter(torch.randn(2))
    marked.__dict__["is_initialized"] = True
    tensors |= {
        "shared": shared,
        "tied": shared,
        "rows": shared[1:3],
        "columns": shared[:, 1::2],
        "transposed": shared.T,
        "permuted": torch.randn(2, 3, 4).half().permute(2, 0, 1),
        "expanded": torch.arange(3).expand(2, 3),
        "scalar": torch.tensor(float("-inf"), dtype=torch.float64),
        "empty": torch.zeros(0, 3),
        "mask": torch.tensor([True, False, True]),
        "parameter": torch.nn.Parameter(torch.randn(2)),
        "marked": marked,
        "fp8": torch.randn(6).to(torch.float8_e4m3fn)[2:],
        "unsigned": torch.arange(4).to(torch.uint16)[1:],
    }
    return tensors


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    tensors = state_dict()
    torch.save(tensors, FOLDER / "zip.bin")
    torch.save(dict(tensors), FOLDER / "protocol4.bin", pickle_protocol=4)
    torch.save(tensors, FOLDER / "legacy.bin", _use_new_zipfile_serialization=False)
    copies = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, FOLDER / "expected.safetensors")
    torch.save(collections.OrderedDict(model=tensors, step=3), FOLDER / "training.bin")
    torch.save(torch.nn.Linear(1, 1), FOLDER / "module.bin")
