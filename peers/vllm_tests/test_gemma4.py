"""The outputs of Gemma 4, whose layers may lack v_proj, or both it and k_proj."""

import pytest
import torch

from goldens.llama import split_experts
from harness import load_in_f32, read_config, read_tensors, write_checkpoint
from vllm_tests import engine, kernels
from vllm_tests.models import MODELS, Model
from vllm_tests.outputs import EXPERTS_KERNEL, LAYOUTS, LINEAR_KERNEL, Case, disagreement

SMALL = MODELS["gemma4_text"]
MIXTURE = Model(
    "gemma4_text",
    SMALL.settings
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 256}
    | {"attention_k_eq_v": True, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0},
    # Layer 1 has no v_proj.
    ("layers.1.self_attn.k_proj",),
)


@pytest.mark.parametrize("layout", ["awq", "channel", "nf4"])
@pytest.mark.parametrize("name", ["small", "mixture"])
def test_output_gives_the_perplexity_of_transformers(outputs, tmp_path, name, layout):
    model = MIXTURE if name == "mixture" else SMALL
    source = model.write(tmp_path)
    flags = [*LAYOUTS[layout], *(f"--skip={skip}" for skip in model.skips)]
    needed = {LINEAR_KERNEL.get(layout)}
    if model is MIXTURE:
        flags.append("--pack-experts")
        needed.add(EXPERTS_KERNEL[layout])
    output = outputs.convert(source, f"gemma4-{name}-{layout}", flags)
    run = engine.run(output, kernels.MISSING & needed)

    # transformers takes the experts only fused, so the source's tensors get the output's values.
    decoded = read_tensors(outputs.convert(output, f"{output.name}-as-f32", LAYOUTS["f32"]))
    weights = {key: tensor.float() for key, tensor in read_tensors(source).items()}
    for key, view in split_experts(weights).items():
        view.copy_(decoded[key])
    dense = write_checkpoint(tmp_path / "dense", weights, read_config(source))
    ids = torch.tensor(run.tokens)
    with torch.no_grad():
        logits = load_in_f32(dense)(ids[None]).logits[0]
    reference = logits[:-1].log_softmax(-1).gather(1, ids[1:, None]).flatten()
    like = Case("mixtral" if model is MIXTURE else "llama", layout)
    assert disagreement(like, run.logprobs, reference) == []
