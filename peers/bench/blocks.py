"""One block of each kind that the families have, at the widths of a published model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from bench import texts
from bench.awq import Case
from bench.checkpoints import cached
from bench.compute import REPEATS, TOKENS, WINDOWS, probe_rate
from bench.measure import Bench, fastest
from bench.table import Row, cost, rate, speedup
from harness import copy_tokenizer, load_exactly

CALIBRATION_WINDOWS = 16
# The sample's tokenizer has so many tokens, which leaves the head a small part of the work.
ONE_BLOCK = {"num_hidden_layers": 1, "vocab_size": 2048, "pad_token_id": 0}
WIDTH_KEYS = "hidden_size", "intermediate_size", "moe_intermediate_size"


@dataclass(frozen=True)
class Block:
    """A model of one block. Keys that are not given take transformers' defaults."""

    name: str
    family: str
    keys: dict[str, Any] = field(default_factory=dict)
    group_size: int = 128

    def folder(self, bench: Bench) -> Path:
        keys = ONE_BLOCK | self.keys
        if bench.tiny:
            keys |= {key: 256 for key in WIDTH_KEYS if key in keys}

        def write(folder: Path) -> Path:
            torch.manual_seed(0)
            config = AutoConfig.for_model(self.family, **keys)
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
            copy_tokenizer(folder)
            return folder

        return cached(bench, f"block-{texts.digest(self.family, keys)}", write)


def widths(hidden: int, mlp: int, heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
    }


# A mixture has few of its experts, and each token goes to as many as in the published model.
QWEN_4B = widths(2560, 9216, 16, 4, 256)
BOTH_KINDS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
QWEN_35B = {"hidden_size": 2048, "num_experts": 32, "layer_types": ["linear_attention"]}
NEMOTRON = {"hidden_size": 2688, "mamba_num_heads": 64}
NEMOTRON_EXPERTS = NEMOTRON | {
    "hybrid_override_pattern": "E",
    "n_routed_experts": 16,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
GEMMA4 = widths(2560, 10240, 8, 2, 256) | {
    "layer_types": ["full_attention"],
    "vocab_size_per_layer_input": 2048,
}
GPT_OSS = widths(2880, 2880, 64, 8, 64) | {"num_local_experts": 8}
GLM_AIR = widths(4096, 10944, 96, 8, 128) | {
    "first_k_dense_replace": 0,
    "n_routed_experts": 16,
    "moe_intermediate_size": 1408,
    "attention_bias": True,
}
BLOCKS = [
    Block("Qwen3.5-4B, DeltaNet", "qwen3_5_text", QWEN_4B | {"layer_types": ["linear_attention"]}),
    Block("Qwen3.5-4B, attention", "qwen3_5_text", QWEN_4B | {"layer_types": ["full_attention"]}),
    # llm-compressor's AWQ needs both kinds of layer.
    Block("Qwen3.5-4B, one block of each", "qwen3_5_text", QWEN_4B | BOTH_KINDS),
    Block("Qwen3.5-35B, DeltaNet and 32 experts", "qwen3_5_moe_text", QWEN_35B),
    Block("Nemotron 3 Nano, Mamba-2", "nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M"}),
    Block("Nemotron 3 Nano, 16 experts", "nemotron_h", NEMOTRON_EXPERTS, group_size=64),
    Block("Gemma 3 4B", "gemma3_text", widths(2560, 10240, 8, 4, 256)),
    Block("Gemma 4 E4B, heads of 512", "gemma4_text", GEMMA4),
    Block("gpt-oss-20b, 8 experts", "gpt_oss", GPT_OSS, group_size=64),
    Block("GLM-4.5-Air, 16 experts", "glm4_moe", GLM_AIR),
    Block("Phi-3-mini", "phi3", widths(3072, 8192, 32, 32, 96)),
]


def families(bench: Bench) -> Iterator[Row]:
    """The scans alone on 512 tokens in F32, and one block with a small head on 4x512 in BF16."""
    yield from scan_rates(bench)
    for block in BLOCKS:
        folder = block.folder(bench)
        ours = probe_rate(bench, "forward", folder)
        model = load_exactly(folder, dtype=torch.bfloat16)
        tokens = torch.randint(model.config.vocab_size, (WINDOWS, texts.WINDOW))
        # transformers' Mamba-2 scan takes several GB for each window.
        batches = tokens.split(1 if "Mamba" in block.name else WINDOWS)
        passes = [partial(model, batch, use_cache=False) for batch in batches]
        theirs = TOKENS / sum(map(inference_seconds, passes))
        yield rate(block.name, "tokens/s", ours, "transformers", theirs, at_least=1.5)


@torch.inference_mode()
def inference_seconds(work: Callable[[], object], repeats: int = REPEATS) -> float:
    return fastest(work, repeats)


def scan_rates(bench: Bench) -> Iterator[Row]:
    """The sizes are those of scanLoad in tensor/tensortest."""
    tokens = 512

    def normal(heads: int, width: int) -> torch.Tensor:
        return torch.randn(1, tokens, heads, width) / width**0.5

    key, beta = normal(32, 128), torch.rand(1, tokens, 32)
    x, b, step = normal(128, 64), normal(8, 128), torch.rand(1, tokens, 128)
    scans = {
        "GatedDeltaRule": partial(torch_chunk_gated_delta_rule, key, key, key, -0.1 * beta, beta),
        "Mamba2Scan": partial(mamba2_chunk_scan, x, step, torch.full([128], -0.1), b, b, 128),
    }
    for name, scan in scans.items():
        [nanoseconds] = bench.go_rates("./tensor/cpu", f"Suite/^{name}$", "ns/op").values()
        ours, theirs = tokens / nanoseconds * 1e9, tokens / inference_seconds(scan, repeats=5)
        yield rate(name, "tokens/s", ours, "transformers", theirs, at_least=3)


def families_awq(bench: Bench) -> Iterator[Row]:
    """One block from loading to saved files, with `--fast --validate weights`."""
    for block in BLOCKS:
        windows = 1 if bench.tiny else CALIBRATION_WINDOWS
        case = Case(block.name, block.folder(bench), windows, block.group_size)
        ours = bench.convert(case.source, *case.flags(bench), "--pack-experts", "--fast")
        try:
            theirs = case.run_peer(bench, "AWQ")
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1][:80].replace("|", " ")
            yield Row(str(case), cost(ours), f"llm-compressor fails: {reason}", None, "")
        else:
            yield speedup(str(case), ours, "llm-compressor AWQ", theirs, at_least=5)
