"""Each family through the program to NF4, AWQ and FP8, and back into transformers."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from goldens.llama import hashed_weight
from harness import load_exactly, read_config, read_tensors, write_checkpoint

SMALL = {
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 8},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "norm_topk_prob": True, "mlp_only_layers": [0]},
    # As in the real model, 128 does not divide the rows of kv_a_proj_with_mqa.
    "deepseek_v3": EXPERTS
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"q_lora_rank": 128, "kv_lora_rank": 128, "num_key_value_heads": 4}
    | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32},
}
MIXTURES = ["mixtral", "qwen3_moe", "deepseek_v3"]
TOKENS = [[(37 * i * i + 11 * i + 5) % 2048 for i in range(48)]]
QUICK = ["--samples", 2, "--seq-len", 64]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Return a BF16 checkpoint of a family, with its experts stored apart or fused."""

    @functools.cache
    def build(family, fused=False):
        folder = tmp_path_factory.mktemp(family)
        config = AutoConfig.for_model(family, **SMALL | FAMILIES[family])
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder, save_original_format=not fused)
        weights = {}
        for name, stored in read_tensors(folder).items():
            matrix = stored.flatten(0, -2) if stored.dim() > 2 else stored
            values = hashed_weight(name, matrix.shape).reshape(stored.shape)
            weights[name] = (values / 2 if "_proj" in name else values).to(stored.dtype)
        return write_checkpoint(folder / "model", weights, read_config(folder))

    return build


@pytest.fixture(scope="module")
def our_logits(llama_probe, tmp_path_factory):
    out = tmp_path_factory.mktemp("logits") / "logits"

    def run(checkpoint):
        llama_probe("logits", checkpoint, windows=TOKENS, out=out)
        return load_file(out)["logits"].clone()

    return run


def distance(got, want):
    """Return the median token's relative error: rounding may send a few to other experts."""
    return ((got.float() - want).norm(dim=-1) / want.norm(dim=-1)).median().item()


def convert(requant, source, output, target, *options):
    if target == "awq":
        options = (*options, "--calibration-samples", 16)
    requant("convert", source, output, "--to", target, *QUICK, *options)
    report = json.loads((output / "requant-report.json").read_text())
    assert report["passed"] and report["gradient_check"]["passed"] and report["tokens"] == 128
    return report


def assert_transformers_agrees(output, source, our_logits):
    """It must compute what we validated, which lies much nearer than the source does."""
    # In training mode bitsandbytes leaves its weights as they are stored.
    model = load_exactly(output, dtype=torch.float32).train()
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype, module.compute_type_is_set = torch.float32, True
        # Only weights are validated, so FP8 activations are turned off.
        module.quantization_enabled = False
    with torch.no_grad():
        theirs = model(torch.tensor(TOKENS)).logits
    ours = our_logits(output)
    assert distance(theirs, ours) < min(0.02, distance(ours, our_logits(source)) / 4)


CONVERSIONS = [
    *[(family, False, "nf4") for family in FAMILIES if family not in MIXTURES],
    *[(family, False, target) for family in FAMILIES for target in ("awq", "fp8")],
    ("mixtral", True, "awq"),
    ("qwen3_moe", True, "fp8"),
]


@pytest.mark.parametrize(("family", "fused", "target"), CONVERSIONS)
def test_output_runs_in_transformers(requant, source, our_logits, tmp_path, family, fused, target):
    output = tmp_path / "output"
    report = convert(requant, source(family, fused), output, target)
    assert ("routing" in report) == (family in MIXTURES)
    experts = [t for name, t in read_tensors(output).items() if ".experts." in name]
    assert not any(t.dtype == torch.bfloat16 and t.shape[-1] >= 128 for t in experts)
    assert_transformers_agrees(output, source(family, fused), our_logits)


@pytest.mark.parametrize("family", MIXTURES)
def test_nf4_experts_are_refused_since_transformers_cannot_run_them(
    requant, source, tmp_path, family
):
    output = tmp_path / "output"
    refused = requant.run("convert", source(family), output, "--to", "nf4")
    assert refused.returncode == 1 and not output.exists()
    assert "AWQ" in refused.stderr and "--pack-experts" in refused.stderr

    convert(requant, source(family), output, "nf4", "--pack-experts")
    with pytest.raises((AssertionError, RuntimeError)):
        load_exactly(output)(torch.tensor(TOKENS))


@pytest.mark.parametrize("family", MIXTURES)
def test_nf4_around_dense_experts(requant, source, our_logits, tmp_path, family):
    convert(requant, source(family), tmp_path / "output", "nf4", "--skip", "experts")
    assert_transformers_agrees(tmp_path / "output", source(family), our_logits)
