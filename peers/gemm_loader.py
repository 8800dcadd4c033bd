"""Load a GEMM-layout AWQ folder in transformers, and save the logits that it computes.

Usage: FOLDER TOKENS.json OUT.safetensors. gptqmodel must be on the import path. It patches
transformers, so the tests run it in a process of its own.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AwqConfig

from harness import load_exactly

if __name__ == "__main__":
    folder, tokens, output = map(Path, sys.argv[1:])
    # The kernel that it would choose for a CPU takes a minute to compile.
    model = load_exactly(folder, quantization_config=AwqConfig(backend="torch_awq"))
    with torch.no_grad():
        save_file({"logits": model(torch.tensor(json.loads(tokens.read_text()))).logits}, output)
