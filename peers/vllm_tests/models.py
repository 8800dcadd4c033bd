"""The source models, and the layers of each that the scattered cases keep dense."""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from families import write_model
from goldens.llama import hashed_weight
from harness import read_config

# Each matrix has several groups or blocks to a row, so that their order matters.
WIDTHS = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 3}
EXPERT_WIDTH = {"moe_intermediate_size": 256}
DEEPSEEK: dict[str, Any] = EXPERT_WIDTH | {
    # vLLM's latent attention for CPUs takes only the real model's 512 + 64 channels of cache.
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
    # DeepSeek's own configs have these keys. vLLM needs them, and transformers does not write them.
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    # As in the real model. With plain RoPE, vLLM's CPU kernel is wrong for latent attention.
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
# One part of each fused module, and a module that is not fused.
DENSE_SKIPS = ("layers.0.self_attn.k_proj", "layers.1.mlp.down_proj", "layers.2.mlp.up_proj")
DEEPSEEK_SKIPS = (
    "layers.0.self_attn.kv_a_proj_with_mqa",
    "layers.1.self_attn.kv_b_proj",
    "layers.1.mlp.shared_experts.up_proj",
    "layers.2.mlp.shared_experts.down_proj",
)


def uneven_weight(name: str, shape: torch.Size) -> torch.Tensor:
    """Vary the size of rows and of blocks. Equal scales would hide one that is misplaced."""
    values = hashed_weight(name, shape)
    if len(shape) != 2 or "layers" not in name:
        return values
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rows, columns = shape
    row_gains = 0.5 + torch.rand(rows, 1, generator=generator)
    block_gains = 0.4 + torch.rand(rows // 128 + 1, columns // 128 + 1, generator=generator)
    return values * row_gains * block_gains.kron(torch.ones(128, 128))[:rows, :columns]


@dataclass(frozen=True)
class Model:
    family: str
    settings: dict[str, Any] = field(default_factory=dict)
    skips: tuple[str, ...] = DENSE_SKIPS
    fused_experts: bool = False
    # Whether the last layer is one for multi-token prediction, which the config does not count.
    draft_layer: bool = False

    def write(self, folder: Path) -> Path:
        settings: dict[str, Any] = WIDTHS | self.settings
        source = write_model(folder, self.family, self.fused_experts, uneven_weight, **settings)
        if self.draft_layer:
            config = read_config(source)
            config["num_hidden_layers"] -= 1
            (source / "config.json").write_text(json.dumps(config))
        return source


MIXTRAL_SKIPS = ("layers.0.self_attn.v_proj", "layers.2.self_attn.o_proj")
DELTA_NET = {"head_dim": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
DELTA_SKIPS = ("layers.0.*.in_proj_z", "layers.1.*.k_proj", "layers.2.*.out_proj")
# in_proj then has whole blocks of rows. vLLM has no floor on the time step.
MAMBA = {"mamba_num_heads": 128, "mamba_head_dim": 16, "ssm_state_size": 32, "time_step_min": 1e-9}
# On a CPU, vLLM refuses experts that have no gate.
NEMOTRON = MAMBA | {"head_dim": 64, "hybrid_override_pattern": "M-*M"}
# The published configs have these keys too.
GLM_FLASH = DEEPSEEK | {"first_k_dense_replace": 1}
MINIMAX = {"head_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True}
MODELS = {
    # A skip list that is matched by prefix would take layers 10 and 11 with layer 1.
    "llama": Model("llama", {"num_hidden_layers": 12}, ("layers.1", "layers.10.mlp.gate_proj")),
    "mistral": Model("mistral"),
    "qwen2": Model("qwen2"),
    "qwen3": Model("qwen3", {"head_dim": 64}),
    "gemma3_text": Model("gemma3_text", {"head_dim": 64, "query_pre_attn_scalar": 48}),
    "gemma4_text": Model(
        "gemma4_text",
        {"num_hidden_layers": 4, "head_dim": 64, "global_head_dim": 128},
        (*DENSE_SKIPS, "layers.3.self_attn.q_proj"),
    ),
    "mixtral": Model("mixtral", skips=MIXTRAL_SKIPS),
    "qwen3_moe": Model("qwen3_moe", EXPERT_WIDTH, ("layers.0.mlp.gate_proj", "layers.1.*.q_proj")),
    "deepseek_v3": Model("deepseek_v3", DEEPSEEK, DEEPSEEK_SKIPS),
    "qwen3_5_text": Model("qwen3_5_text", DELTA_NET, DELTA_SKIPS),
    "qwen3_5_moe_text": Model("qwen3_5_moe_text", DELTA_NET | EXPERT_WIDTH, DELTA_SKIPS),
    "qwen3_next": Model("qwen3_next", DELTA_NET | EXPERT_WIDTH, DELTA_SKIPS[1:]),
    "nemotron_h": Model("nemotron_h", NEMOTRON, ("layers.0.*.in_proj", "layers.2.*.k_proj")),
    "fused_mixtral": Model("mixtral", skips=MIXTRAL_SKIPS, fused_experts=True),
    "deepseek_no_q_lora": Model("deepseek_v3", DEEPSEEK | {"q_lora_rank": None}, DEEPSEEK_SKIPS),
    "deepseek_mtp": Model("deepseek_v3", DEEPSEEK, draft_layer=True),
    "gemma2": Model("gemma2", {"head_dim": 64, "tie_word_embeddings": True}),
    "granite": Model("granite"),
    "ministral3": Model("ministral3", {"head_dim": 64}),
    "glm4_moe": Model("glm4_moe", EXPERT_WIDTH | {"head_dim": 64}, MIXTRAL_SKIPS),
    "glm4_moe_lite": Model("glm4_moe_lite", GLM_FLASH, DEEPSEEK_SKIPS),
    "minimax_m2": Model("minimax_m2", MINIMAX, MIXTRAL_SKIPS),
    "phi3": Model("phi3", {"pad_token_id": 0}, ("layers.0.*.qkv_proj", "layers.1.*.gate_up_proj")),
    # requant does not run Qwen2-MoE. Its experts must be skipped, which puts a regular expression
    # in the skip list.
    "qwen2_moe": Model(
        "qwen2_moe",
        EXPERT_WIDTH | {"num_experts": 4, "shared_expert_intermediate_size": 256},
        ("mlp", "layers.1.self_attn.v_proj"),
    ),
}
