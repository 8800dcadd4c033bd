"""Write tensor/testdata/adamw.json: 100 steps of torch.optim.AdamW in F32.

The loss is sum((weight * curvature - target * cos(0.3 * step)) ** 2). Curvatures span
six orders of magnitude, so that epsilon matters for some elements.
"""

import json
import math
from pathlib import Path

import torch

OUTPUT = Path(__file__).resolve().parents[2] / "tensor" / "testdata" / "adamw.json"
STEPS = 100
LENGTH = 19
CUSTOM = {
    "LearningRate": 0.01,
    "Beta1": 0.8,
    "Beta2": 0.95,
    "Epsilon": 1e-6,
    "WeightDecay": 0.1,
}


def optimize(
    start: torch.Tensor, curvature: torch.Tensor, target: torch.Tensor, custom: bool
) -> list[float]:
    """Return the weights after the last step, under CUSTOM or PyTorch's defaults."""
    weight = start.clone().requires_grad_()
    optimizer = torch.optim.AdamW([weight])
    if custom:
        optimizer.param_groups[0].update(
            lr=CUSTOM["LearningRate"],
            betas=(CUSTOM["Beta1"], CUSTOM["Beta2"]),
            eps=CUSTOM["Epsilon"],
            weight_decay=CUSTOM["WeightDecay"],
        )
    for step in range(STEPS):
        optimizer.zero_grad()
        miss = weight * curvature - target * math.cos(0.3 * step)
        torch.autograd.backward(miss.square().sum())
        optimizer.step()
    return weight.tolist()


def main() -> None:
    """Write the inputs and the outcome of both settings."""
    torch.manual_seed(0)
    start = torch.randn(LENGTH) / 2
    curvature = torch.logspace(-5, 1, LENGTH)
    target = torch.randn(LENGTH) * curvature
    golden = {
        "Torch": torch.__version__,
        "Steps": STEPS,
        "Start": start.tolist(),
        "Curvature": curvature.tolist(),
        "Target": target.tolist(),
        "Runs": [
            {"Settings": {}, "End": optimize(start, curvature, target, custom=False)},
            {
                "Settings": CUSTOM,
                "End": optimize(start, curvature, target, custom=True),
            },
        ],
    }
    OUTPUT.write_text(json.dumps(golden) + "\n")


if __name__ == "__main__":
    main()
