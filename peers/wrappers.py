"""Small vision-language models, built by transformers around the decoders of families.py."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from families import FAMILIES, SMALL, write_filled
from goldens.llama import hashed_weight

IMAGE_TOKEN = 2047
# Every picture has 16 patches of 4 by 4 pixels, which become 4 tokens.
IMAGE_TOKENS = 4


def pixels(*shape: int) -> torch.Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def positions(side: int) -> torch.Tensor:
    return torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1)[None]


@dataclass(frozen=True)
class Wrapper:
    # The family whose small settings the decoder has, and others that are laid over them.
    decoder: str
    text: dict[str, Any]
    vision: dict[str, Any]
    # The arguments of forward that hold a picture.
    image: dict[str, torch.Tensor]
    outer: dict[str, Any] = field(default_factory=dict)
    # Whether transformers loads experts only as they are in its memory, and so never quantized.
    needs_fused_experts: bool = False
    # Set where a model type has a second entry, under another name.
    model_type: str = ""


TOWER: dict[str, Any] = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
FIXED_SIZE_TOWER = TOWER | {"image_size": 16}
QWEN_TOWER: dict[str, Any] = {"depth": 2, "num_heads": 2, "patch_size": 4}
QWEN25_TOWER = QWEN_TOWER | {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 128}
QWEN35_TOWER = QWEN25_TOWER | {"num_position_embeddings": 16}
QWEN3_TOWER = QWEN35_TOWER | {"deepstack_visual_indexes": [0]}
GRID = {"image_grid_thw": torch.tensor([[1, 4, 4]])}
QWEN_IMAGE = GRID | {"pixel_values": pixels(16, 96)}
MROPE: dict[str, Any] = {"rope_parameters": {"rope_type": "default", "mrope_section": [6, 5, 5]}}
QUARTER_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 32, "pooling_kernel_size": 2}
GEMMA4_IMAGE = {"pixel_values": pixels(1, 16, 48), "image_position_ids": positions(4)}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
SMOL = Wrapper("llama", {}, FIXED_SIZE_TOWER, {"pixel_values": pixels(1, 1, 3, 16, 16)})
WRAPPERS = {
    "gemma3": Wrapper(
        "gemma3_text",
        {},
        FIXED_SIZE_TOWER,
        {"pixel_values": pixels(1, 3, 16, 16)},
        {"mm_tokens_per_image": IMAGE_TOKENS},
    ),
    "gemma4": Wrapper("gemma4_text", {}, GEMMA4_TOWER, GEMMA4_IMAGE),
    "gemma4_moe": Wrapper(
        "gemma4_text",
        GEMMA4_EXPERTS | {"moe_intermediate_size": 128},
        GEMMA4_TOWER,
        GEMMA4_IMAGE,
        needs_fused_experts=True,
        model_type="gemma4",
    ),
    "gemma4_unified": Wrapper(
        "gemma4_unified_text",
        {},
        {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32},
        {"pixel_values": pixels(1, 4, 192), "image_position_ids": positions(2)},
    ),
    "idefics3": SMOL,
    "kimi_k25": Wrapper(
        "deepseek_v3",
        {},
        TOWER | {"pos_emb_height": 4, "pos_emb_width": 4},
        GRID | {"pixel_values": pixels(16, 3, 4, 4)},
        {"projection_hidden_size": 32, "tie_word_embeddings": False},
    ),
    "mistral3": Wrapper(
        "mistral",
        {},
        FIXED_SIZE_TOWER | {"model_type": "pixtral"},
        {"pixel_values": pixels(1, 3, 16, 16), "image_sizes": torch.tensor([[16, 16]])},
        {"tie_word_embeddings": False},
    ),
    "muse_glimmer": Wrapper(
        "muse_glimmer_text",
        {"head_dim": 32, "sliding_window": 8},
        TOWER | {"pos_emb_height": 4, "pos_emb_width": 4},
        QWEN_IMAGE,
        {"out_hidden_size": 128, "projector_hidden_size": 32},
    ),
    "qwen2_5_vl": Wrapper("qwen2", MROPE, QWEN25_TOWER | {"window_size": 16}, QWEN_IMAGE),
    "qwen2_vl": Wrapper(
        "qwen2", MROPE, QWEN_TOWER | {"embed_dim": 32, "hidden_size": 128}, QWEN_IMAGE
    ),
    "qwen3_5": Wrapper("qwen3_5_text", QUARTER_MROPE, QWEN35_TOWER, QWEN_IMAGE),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", QUARTER_MROPE, QWEN35_TOWER, QWEN_IMAGE),
    "qwen3_vl": Wrapper("qwen3", MROPE, QWEN3_TOWER, QWEN_IMAGE, {"tie_word_embeddings": True}),
    "qwen3_vl_moe": Wrapper("qwen3_moe", MROPE, QWEN3_TOWER, QWEN_IMAGE, needs_fused_experts=True),
    "smolvlm": SMOL,
}


def wrapper_config(name: str, **text: Any) -> Any:
    wrapper = WRAPPERS[name]
    config = AutoConfig.for_model(
        wrapper.model_type or name,
        text_config=copy.deepcopy(SMALL | FAMILIES.get(wrapper.decoder, {}) | wrapper.text | text),
        vision_config=dict(wrapper.vision),
        **wrapper.outer,
    )
    config.image_token_id = IMAGE_TOKEN
    return config


def write_wrapper(folder: Path, name: str, as_in_memory: bool = False, **text: Any) -> Path:
    """Write a BF16 checkpoint inside a folder, under the published names or those in memory."""
    config = wrapper_config(name, **text)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)

    def weight(tensor: str, shape: torch.Size) -> torch.Tensor:
        # Gemma 4 does not scale its attention scores, and would amplify all rounding tenfold.
        is_gentler = name.startswith("gemma4") and tensor.endswith("q_norm.weight")
        return hashed_weight(tensor, shape) / (8 if is_gentler else 1)

    return write_filled(folder, model, as_in_memory, weight)


def with_image(name: str, tokens: list[int]) -> dict[str, torch.Tensor]:
    """Return the arguments of forward for a text that has a picture after its first token."""
    ids = torch.tensor([[tokens[0], *[IMAGE_TOKEN] * IMAGE_TOKENS, *tokens[1:]]])
    arguments = WRAPPERS[name].image | {"input_ids": ids}
    if name.startswith("qwen"):
        arguments["mm_token_type_ids"] = (ids == IMAGE_TOKEN).int()
    return arguments
