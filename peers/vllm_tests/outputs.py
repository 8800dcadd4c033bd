"""The conversions under test, and what transformers computes on each output."""

from dataclasses import dataclass
from pathlib import Path

import torch

from families import MIXTURES
from harness import SAMPLE, Requant, load_in_f32
from vllm_tests import kernels
from vllm_tests.models import MODELS, Model

AWQ = ["--to", "awq", "--calibration-samples", "4", "--seq-len", "64"]
LAYOUTS = {
    "bf16": ["--to", "bf16"],
    "f16": ["--to", "f16"],
    "f32": ["--to", "f32"],
    "awq": AWQ,
    "gemm": [*AWQ, "--layout", "gemm"],
    "channel": ["--to", "fp8", "--scales", "channel"],
    "block": ["--to", "fp8", "--scales", "block"],
    "int8": ["--to", "int8"],
    "nf4": ["--to", "nf4"],
    # The GEMM output, moved into compressed-tensors with its zero points.
    "repacked": ["--to", "awq"],
    # Outputs adds a --target-size, which gives layers groups of 128, 64 and 32, or int8.
    "mixed": [*AWQ, "--validate", "full", "--samples", "2", "--max-kl", "10"],
}
QUANTIZED = ["awq", "gemm", "channel", "block", "nf4"]
ONLY_VLLM_RUNS_EXPERTS = ["gemm", "nf4", "repacked"]

# The kernels of kernels.HAS_KERNEL that a layout needs.
LINEAR_KERNEL = {
    "awq": "int4 linear",
    "gemm": "int4 linear",
    "repacked": "int4 linear",
    "mixed": "int4 linear",
    "block": "block FP8 linear",
}
EXPERTS_KERNEL = {
    "awq": "int4 experts",
    "gemm": "int4 experts",
    "mixed": "int4 experts",
    "repacked": "asymmetric int4 experts",
    "block": "block FP8 experts",
    "channel": "channel FP8 experts",
    "nf4": "NF4 experts",
}


@dataclass(frozen=True)
class Case:
    """A model of MODELS, or the trained "sample", and how it is converted."""

    name: str
    layout: str
    scattered: bool = False
    # Whether the routed experts of one block stay dense.
    dense_experts: bool = False
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        kinds = ["scattered"] * self.scattered + ["dense_experts"] * self.dense_experts
        return "-".join([self.name, self.layout, *kinds, *(o.strip("-") for o in self.options)])

    @property
    def model(self) -> Model:
        return Model("llama") if self.name == "sample" else MODELS[self.name]

    @property
    def needs_pack_experts(self) -> bool:
        if self.model.family not in MIXTURES:
            return False
        return self.dense_experts if self.layout == "awq" else self.layout in ONLY_VLLM_RUNS_EXPERTS

    @property
    def flags(self) -> list[str]:
        skips = self.model.skips * self.scattered + ("layers.1.*.experts",) * self.dense_experts
        flags = [*LAYOUTS[self.layout], *self.options, *(f"--skip={skip}" for skip in skips)]
        return flags + ["--pack-experts"] * self.needs_pack_experts

    @property
    def loads_in_transformers(self) -> bool:
        """GEMM needs a package that patches transformers, and it refuses partial FP8 blocks."""
        partial_blocks = (self.model.family, self.layout) == ("deepseek_v3", "block")
        return not (self.needs_pack_experts or self.layout == "gemm" or partial_blocks)

    @property
    def fallbacks(self) -> frozenset[str]:
        """The kernels that the output needs and this CPU lacks."""
        experts = EXPERTS_KERNEL.get(self.layout) if self.model.family in MIXTURES else None
        int8 = "int8 linear" if self.layout in ("int8", "mixed") else None
        return kernels.MISSING & {LINEAR_KERNEL.get(self.layout), experts, int8}

    @property
    def rounds_activations(self) -> bool:
        """Whether vLLM may multiply in 8 bits, as its AMX kernels do."""
        return self.layout == "channel" or kernels.AMX and self.layout in LINEAR_KERNEL


@dataclass(frozen=True)
class Outputs:
    """Builds each source and each output once, in a folder."""

    requant: Requant
    folder: Path

    def source(self, case: Case) -> Path:
        if case.layout == "repacked":
            return self.output(Case(case.name, "gemm"))
        if case.name == "sample":
            return SAMPLE
        source = self.folder / case.name / "model"
        return source if source.exists() else case.model.write(source.parent)

    def convert(self, source: Path, name: str, flags: list[str]) -> Path:
        output = self.folder / name
        if not output.exists():
            self.requant("convert", source, output, "--validate", "weights", *flags)
        return output

    def output(self, case: Case) -> Path:
        flags = case.flags
        if case.layout == "mixed":
            plan = self.requant("plan", self.source(case), *flags)
            flags += ["--target-size", str(plan["output_bytes"] + 250_000)]
        return self.convert(self.source(case), str(case), flags)

    @torch.no_grad()
    def reference(self, case: Case, tokens: list[int]) -> torch.Tensor:
        """Return transformers' log-probability of each token but the first."""
        folder = self.output(case)
        # This version of transformers cannot load a quantized Nemotron-H in F32.
        if not case.loads_in_transformers or case.model.family == "nemotron_h":
            folder = self.convert(folder, f"{case}-as-f32", LAYOUTS["f32"])
        model = load_in_f32(folder)
        # This version of transformers leaves the routers of a quantized Mixtral in BF16.
        for name, parameter in model.named_parameters():
            if name.endswith(".gate.weight"):
                parameter.data = parameter.data.float()
        ids = torch.tensor(tokens)
        logits = model(ids[None]).logits[0]
        return logits[:-1].log_softmax(-1).gather(1, ids[1:, None]).flatten()


def disagreement(case: Case, logprobs: torch.Tensor, reference: torch.Tensor) -> list[str]:
    """List the figures by which two runs differ more than their arithmetic explains.

    Rounding sends a few tokens to other experts. That moves a mixture's perplexity, and is why the
    largest differences are not judged.
    """
    differences = (logprobs - reference).abs()
    perplexity_limit = 0.03 if case.model.family in MIXTURES else 0.01
    figures = {
        "log of the perplexity ratio": ((logprobs - reference).mean().abs(), perplexity_limit),
        "median difference": (differences.median(), 0.03),
        "90th percentile": (differences.quantile(0.9), 0.08),
    }
    print(case, *(f"{figure}: {value:.4f}" for figure, (value, _) in figures.items()), sep="; ")
    slack = 3 if case.rounds_activations else 1
    return [
        f"{figure} is {value:.4f}, above {limit * slack:.2f}"
        for figure, (value, limit) in figures.items()
        if not value <= limit * slack
    ]
