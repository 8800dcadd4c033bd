"""The models under test: synthetic ones of real shapes, and small trained ones."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from bench.measure import Bench
from bench.stored import BF16, Encoding
from bench.texts import CACHE, digest
from harness import SAMPLE, Tensors, copy_tokenizer

BLOCKS_PER_SHARD = 4
HEAD_COUNT, KV_HEAD_COUNT = 32, 8


@dataclass(frozen=True)
class Shape:
    """A Llama or, with experts, a Mixtral. The vocabulary is that of the sample's tokenizer."""

    layers: int
    hidden: int
    mlp: int
    vocabulary: int = 2048
    experts: int = 0
    active_experts: int = 0

    def scaled(self, bench: Bench) -> "Shape":
        if not bench.tiny:
            return self
        return replace(self, layers=min(self.layers, 2), hidden=512, mlp=256, vocabulary=2048)

    def config(self) -> dict[str, Any]:
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_attention_heads": HEAD_COUNT,
            "num_key_value_heads": KV_HEAD_COUNT,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": True,
        }
        mixture = {
            "architectures": ["MixtralForCausalLM"],
            "model_type": "mixtral",
            "num_local_experts": self.experts,
            "num_experts_per_tok": self.active_experts,
        }
        return config | mixture if self.experts else config

    def linears(self) -> dict[str, tuple[int, int]]:
        square, kv = (
            (self.hidden, self.hidden),
            (self.hidden * KV_HEAD_COUNT // HEAD_COUNT, self.hidden),
        )
        up, down = (self.mlp, self.hidden), (self.hidden, self.mlp)
        attention = {"q": square, "k": kv, "v": kv, "o": square}
        linears = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
        if not self.experts:
            return linears | {"mlp.gate_proj": up, "mlp.up_proj": up, "mlp.down_proj": down}
        return linears | {
            f"block_sparse_moe.experts.{expert}.{name}": shape
            for expert in range(self.experts)
            for name, shape in {"w1": up, "w3": up, "w2": down}.items()
        }


ONE_B = Shape(layers=16, hidden=2048, mlp=8192)
EIGHT_B = Shape(layers=32, hidden=4096, mlp=14336, vocabulary=128256)
TEN_B = Shape(layers=46, hidden=4096, mlp=14336)


def normal(*shape: int) -> torch.Tensor:
    return (0.02 * torch.randn(shape)).bfloat16()


def random_block(shape: Shape, encoding: Encoding) -> Tensors:
    block = {
        f"{norm}_layernorm.weight": torch.ones(shape.hidden, dtype=torch.bfloat16)
        for norm in ("input", "post_attention")
    }
    if shape.experts:
        block["block_sparse_moe.gate.weight"] = normal(shape.experts, shape.hidden)
    for module, size in shape.linears().items():
        block |= {f"{module}.{name}": t for name, t in encoding.encode(normal(*size)).items()}
    return block


def write_synthetic(folder: Path, shape: Shape, encoding: Encoding) -> Path:
    """Write a model whose blocks all hold the same random weights, at the speed of the disk."""
    torch.manual_seed(0)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    block = random_block(shape, encoding)
    weight_map: dict[str, str] = {}
    for first in range(0, shape.layers, BLOCKS_PER_SHARD):
        layers = range(shape.layers)[first : first + BLOCKS_PER_SHARD]
        shard = {f"model.layers.{i}.{name}": t.clone() for i in layers for name, t in block.items()}
        if first == 0:
            shard["model.embed_tokens.weight"] = normal(shape.vocabulary, shape.hidden)
            shard["model.norm.weight"] = block["input_layernorm.weight"]
        file = f"model-{first:05}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    index = {"metadata": {}, "weight_map": weight_map}
    quantization = {"quantization_config": encoding.config} if encoding.config else {}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(shape.config() | quantization))
    copy_tokenizer(folder)
    return folder


def cached_synthetic(bench: Bench, shape: Shape, encoding: Encoding = BF16) -> Path:
    shape = shape.scaled(bench)
    folder = CACHE / f"synthetic-{digest(shape, encoding.name)}"
    if not folder.exists():
        write_synthetic(bench.scratch / "partial", shape, encoding).rename(folder)
    return folder


def scratch_synthetic(bench: Bench, shape: Shape, encoding: Encoding = BF16) -> Path:
    """Write a model that is needed once, in place of the last such."""
    return write_synthetic(bench.scratch / "synthetic", shape.scaled(bench), encoding)


def bf16_sample(bench: Bench) -> Path:
    folder = CACHE / "sample-bf16"
    if not folder.exists():
        bench.convert(SAMPLE, "--to", "bf16")
        bench.output.rename(folder)
    return folder
