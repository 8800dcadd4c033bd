"""The models under test: synthetic ones of real shapes, and small trained ones."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from bench.measure import Bench
from bench.stored import BF16, Encoding
from bench.texts import CACHE, digest
from harness import SAMPLE, Tensors, copy_tokenizer, write_checkpoint

BLOCKS_PER_SHARD = 4
HEAD_COUNT, KV_HEAD_COUNT = 32, 8


@dataclass(frozen=True)
class Shape:
    """A Llama or, with experts, a Mixtral. It gets the sample's tokenizer, of 2048 tokens."""

    layers: int
    hidden: int
    mlp: int
    vocabulary: int = 2048
    experts: int = 0
    active_experts: int = 0

    def scaled(self, bench: Bench) -> "Shape":
        if not bench.tiny:
            return self
        largest = {"layers": 2, "hidden": 512, "mlp": 256, "experts": 32}
        return replace(self, **{key: min(getattr(self, key), largest[key]) for key in largest})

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
        square = self.hidden, self.hidden
        kv = self.hidden * KV_HEAD_COUNT // HEAD_COUNT, self.hidden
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
TWO_BLOCKS = replace(ONE_B, layers=2)
# As in DeepSeek-V3, 45,000 weights, which in FP8 make 90,000 tensors.
MANY_EXPERTS = Shape(layers=60, hidden=128, mlp=32, experts=250, active_experts=8)
LARGE_VOCABULARY = 151936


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
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(encoding.describe(shape.config())))
    copy_tokenizer(folder)
    return folder


def cached(bench: Bench, name: str, write: Callable[[Path], Path]) -> Path:
    """Return an input that is kept between runs. `write` gets a free path, and returns its own."""
    if not (CACHE / name).exists():
        write(bench.scratch / "partial").rename(CACHE / name)
    return CACHE / name


def cached_synthetic(bench: Bench, shape: Shape, encoding: Encoding = BF16) -> Path:
    shape = shape.scaled(bench)
    name = f"synthetic-{digest(shape, encoding.name)}"
    return cached(bench, name, lambda folder: write_synthetic(folder, shape, encoding))


def cached_single_weight(bench: Bench, size: tuple[int, int], encoding: Encoding) -> Path:
    """Return a checkpoint of one linear weight, which repeats a band of random rows."""
    band_rows = 128
    rows, columns = (band_rows, size[1]) if bench.tiny else size

    def write(folder: Path) -> Path:
        torch.manual_seed(0)
        tensors = {
            f"model.layers.0.mlp.up_proj.{name}": band.repeat(rows // band_rows, 1)
            for name, band in encoding.encode(normal(band_rows, columns)).items()
        }
        # Without an embedding, requant would not take it for a model that it may quantize.
        tensors["model.embed_tokens.weight"] = normal(1, columns)
        return write_checkpoint(folder, tensors, encoding.describe({"dtype": "bfloat16"}))

    return cached(bench, f"weight-{digest(rows, columns, encoding.name)}", write)


def scratch_synthetic(bench: Bench, shape: Shape, encoding: Encoding = BF16) -> Path:
    """Write a model that is needed once, in place of the last such."""
    return write_synthetic(bench.scratch / "synthetic", shape.scaled(bench), encoding)


def bf16_sample(bench: Bench) -> Path:
    return cached(bench, "sample-bf16", lambda _: converted(bench, SAMPLE, "bf16"))


def converted(bench: Bench, source: Path, target: str) -> Path:
    """Return requant's conversion of a model, in place of the last one to that format."""
    bench.convert(source, "--to", target)
    return bench.keep_output(target)
