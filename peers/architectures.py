"""Builds a tiny random model of any architecture that transformers has, from its default config."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

from harness import copy_tokenizer

LAYERS, WIDTH, VOCABULARY = 3, 128, 2048
MOST_PARAMETERS = 15_000_000
# The class of each model type. A later table wins, so a wrapper gets its towers.
CLASSES: dict[str, str | tuple[str, ...]] = {
    **modeling_auto.MODEL_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
# The values that make a model small, each with the keys that take it.
SMALL = {
    LAYERS: "num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers "
    "num_decoder_layers",
    WIDTH: "hidden_size d_model n_embd embed_dim out_hidden_size projection_dim q_lora_rank "
    "kv_lora_rank moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size lru_width output_dim "
    "hidden_size_per_layer_input o_lora_rank mamba_d_ssm emb_dim dim hidden_dim embedding_dim "
    "d_latents projector_hidden_size projector_input_dim projector_output_dim mlp_dim",
    2 * WIDTH: "intermediate_size intermediate_size_mlp ffn_dim d_ff ffn_hidden_size "
    "encoder_ffn_dim decoder_ffn_dim dense_intermediate_size dim_ff d_inner "
    "alignment_intermediate_size vision_output_dim",
    VOCABULARY: "vocab_size vocab_size_per_layer_input entity_vocab_size decoder_vocab_size "
    "src_vocab_size tgt_vocab_size encoder_hash_byte_group_vocab shape_vocab_size",
    2: "num_attention_heads num_key_value_heads num_heads n_head n_heads num_experts_per_tok "
    "encoder_attention_heads decoder_attention_heads moe_k moe_topk top_k_experts index_n_heads "
    "num_experts_per_token linear_num_key_heads linear_num_value_heads linear_num_heads "
    "swa_num_attention_heads swa_num_key_value_heads mamba_n_heads",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num "
    "mamba_num_heads",
    64: "head_dim d_kv v_head_dim qk_head_dim mamba_d_head mamba_head_dim index_head_dim",
    32: "max_source_positions qk_nope_head_dim qk_rope_head_dim mamba_d_state mamba_chunk_size",
    1: "n_group topk_group first_k_dense_replace n_groups n_shared_experts "
    "pad_token_id bos_token_id eos_token_id",
    0: "num_kv_shared_layers",
}
VALUES = {key: value for value, keys in SMALL.items() for key in keys.split()}
ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": WIDTH}
# These default to None, which their models do not take.
REQUIRED = {"num_experts_per_tok", "n_routed_experts", "n_shared_experts", "num_experts"}
REQUIRED |= {
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "moe_intermediate_size",
    "top_k_experts",
}
# A config derives these from its other settings.
DERIVED = {"per_layer_config", "out_features", "out_indices", "stage_names"}
RESNET = {
    "model_type": "resnet",
    "depths": [1] * 4,
    "hidden_sizes": [32] * 4,
    "out_indices": [2, 3, 4],
}
IMAGE_TOKENS = {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}}
OWN_SETTINGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["detr", "conditional_detr", "deformable_detr"], {"backbone_config": RESNET}),
    **dict.fromkeys(["dab-detr", "table-transformer"], {"backbone_config": RESNET}),
    **dict.fromkeys(["swin", "swinv2", "donut-swin"], {"embed_dim": 32, "num_heads": [2] * 4}),
    **dict.fromkeys(["chameleon", "emu3"], IMAGE_TOKENS),
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8}},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    "mamba2": {"num_heads": 4},
    "reformer": {"is_decoder": True},
    "zamba": {"layers_block_type": ["hybrid", "mamba", "hybrid"]},
    "gemma3n_text": {"intermediate_size": 2 * WIDTH},
    "glm5_next_text": {"qk_rope_head_dim": 0, "qk_nope_head_dim": 64},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse", "sparse"]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 64,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
    "molmo2_adapter": {"vision_feature_layer": [2, 1]},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "zaya": {"num_experts_per_tok": 1},
    "granitemoehybrid": {"mamba_n_heads": 4, "layer_types": ["mamba", "attention", "mamba"]},
    "bamba": {"mamba_n_heads": 4, "attn_layer_indices": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
}


def shrink(settings: dict[str, Any], values: dict[str, int]) -> dict[str, Any]:
    layers, small = settings.get("num_hidden_layers"), {}
    for key, value in settings.items():
        if key in DERIVED:
            continue
        if isinstance(value, dict):
            value = shrink(value, values)
        elif key == "depths" and isinstance(value, list):
            value = [1] * len(value)
        elif isinstance(value, list) and len(value) == layers:
            # The first layers, and then one of another kind if there is any.
            first = value[: LAYERS - 1]
            value = [*first, next((kind for kind in value if kind not in first), value[-1])]
        elif key in values and (type(value) is int or (value is None and key in REQUIRED)):
            value = values[key]
        small[key] = value
    if "qk_rope_head_dim" in small and "head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small | OWN_SETTINGS.get(settings.get("model_type", ""), {})


def model_class(model_type: str) -> Any:
    names = CLASSES[model_type]
    return getattr(transformers, names if isinstance(names, str) else names[0])


def tiny_config(model_type: str) -> Any:
    default = AutoConfig.for_model(model_type)
    # Multimodal RoPE divides a head of 128 among its axes.
    is_multimodal = any(mark in model_type for mark in ("_vl", "_omni", "cosmos3"))
    settings = shrink(default.to_dict(), VALUES | (ONE_HEAD if is_multimodal else {}))
    return type(default).from_dict(settings)


def write_tiny_model(folder: Path, model_type: str) -> Path:
    """Save a seeded BF16 model as save_pretrained does, under the names of published files."""
    config, build = tiny_config(model_type), model_class(model_type)._from_config
    with torch.device("meta"), no_init_weights():
        if (count := build(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"{model_type} still has {count} parameters")
    torch.manual_seed(0)
    build(config, dtype=torch.bfloat16).save_pretrained(folder)
    copy_tokenizer(folder)
    return folder
