"""What the conformance tests and the benchmarks share: running requant and reading checkpoints."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).resolve().parents[1]
SAMPLE = ROOT / "testdata" / "tiny-llama-fp8"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VALIDATION_TEXT = ROOT / "formats" / "corpus" / "passage.txt"
TOOLS = Path(os.environ.get("TOOLS", Path.home() / ".cache" / "requant-tools"))
PASSAGE = (
    "The bridge was opened in 1894 , after eight years of work , and carried the main road to the "
    "north of the city . During the war it was damaged twice , and in the following decade it was "
    "replaced by a wider one . The old towers still stand on both banks of the river ."
)

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Requant:
    """The program that $REQUANT names, kept apart from the user's own jobs, servers and buckets."""

    home: Path

    def command(self, *arguments: object) -> list[str]:
        program = os.environ.get("REQUANT", ROOT / "bin" / "requant")
        return [str(word) for word in (program, *arguments)]

    def environment(self) -> dict[str, str]:
        remote = "TEMPORAL_", "AWS_"
        kept = {key: value for key, value in os.environ.items() if not key.startswith(remote)}
        return kept | {"REQUANT_HOME": str(self.home)}

    def run(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        """Run a command that may fail, for its exit status and messages."""
        command = self.command(*arguments)
        return subprocess.run(command, env=self.environment(), capture_output=True, text=True)

    def __call__(self, *arguments: object) -> Any:
        """Run a command that must succeed, and return what --json prints."""
        finished = self.run(*arguments, "--json")
        if finished.returncode != 0:
            raise RuntimeError(f"{finished.args} exited {finished.returncode}:\n{finished.stderr}")
        return json.loads(finished.stdout)


def build_probe(name: str, folder: Path) -> Path:
    """Compile peers/probe/NAME into a folder."""
    program = folder / name
    command = [os.environ.get("GO", "go"), "build", "-o", str(program), f"./peers/probe/{name}"]
    subprocess.run(command, cwd=ROOT, check=True)
    return program


def download(name: str) -> Path:
    """Return the cached folder of a published model's configuration, tokenizer and weights."""
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.safetensors"]))


def read_tensors(folder: Path) -> Tensors:
    """Return the tensors of every shard, as stored."""
    shards = sorted(folder.glob("*.safetensors"))
    if not shards:
        raise FileNotFoundError(f"{folder} holds no safetensors file")
    return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}


def load_exactly(folder: Path, kind: Any = AutoModelForCausalLM, **options: Any) -> Any:
    """Load a model in transformers, which must use every stored tensor and invent none."""
    model, loading = kind.from_pretrained(
        folder, output_loading_info=True, **{"device_map": "cpu", **options}
    )
    if faults := {fault: names for fault, names in loading.items() if names}:
        raise AssertionError(f"transformers did not load {folder} as it is stored: {faults}")
    return model.eval()


def load_in_f32(folder: Path, kind: Any = AutoModelForCausalLM) -> Any:
    """Load a model so that it computes in F32, with only its weights quantized."""
    # In training mode bitsandbytes leaves its weights as they are stored.
    model = load_exactly(folder, kind, dtype=torch.float32).train()
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype, module.compute_type_is_set = torch.float32, True
        # compressed-tensors would round the activations to FP8.
        module.quantization_enabled = False
    # Beside NF4 and block FP8, transformers leaves each `weight` in its stored dtype.
    for name, weight in model.named_parameters():
        if name.endswith(".weight") and weight.dtype == torch.bfloat16:
            weight.data = weight.data.float()
    return model


def assert_same_bits(got: Tensors, want: Tensors) -> None:
    """Names, dtypes, shapes and bytes must agree, so -0 differs from 0."""
    assert got.keys() == want.keys(), f"on one side only: {sorted(got.keys() ^ want.keys())}"
    for name, expected in want.items():
        actual = got[name]
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        differing = actual.flatten().view(torch.uint8) != expected.flatten().view(torch.uint8)
        assert not differing.any(), f"{name}: {differing.sum()} of {len(differing)} bytes differ"


def kl_divergence(source_logits: torch.Tensor, candidate_logits: torch.Tensor) -> float:
    """Return the mean KL of the candidate's next-token distributions from the source's."""
    p, q = source_logits.float().log_softmax(-1), candidate_logits.float().log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1).mean().item()


def write_checkpoint(folder: Path, tensors: Tensors, config: dict[str, Any]) -> Path:
    """Write a model folder with one weights file and the sample's tokenizer."""
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    copy_tokenizer(folder)
    return folder


def copy_tokenizer(folder: Path) -> None:
    for file in SAMPLE.glob("tokenizer*.json"):
        shutil.copy(file, folder)


def read_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text())


@torch.no_grad()
def kl_on_passage(source: Any, candidate: Any) -> float:
    """Return one loaded model's mean KL from another, on a short text in the sample's tokens."""
    ids = Tokenizer.from_file(str(SAMPLE / "tokenizer.json")).encode(PASSAGE).ids
    tokens = torch.tensor([ids])
    return kl_divergence(source(tokens).logits, candidate(tokens).logits)
