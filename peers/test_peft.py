"""QLoRA on our NF4, as PEFT does it."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

from harness import PASSAGE, SAMPLE, load_exactly


def test_an_adapter_trains_saves_and_loads(requant, tmp_path):
    output, adapter = tmp_path / "nf4", tmp_path / "adapter"
    requant("convert", SAMPLE, output, "--to", "nf4", "--validate", "weights")
    tokens = AutoTokenizer.from_pretrained(output)(PASSAGE, return_tensors="pt").input_ids

    def loss(model):
        return model(tokens, labels=tokens).loss

    torch.manual_seed(0)
    lora = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(load_exactly(output), lora).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    before = loss(model).item()
    for _ in range(8):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    after = loss(model).item()
    assert after < 0.85 * before

    model.save_pretrained(adapter)
    loaded = PeftModel.from_pretrained(load_exactly(output), adapter)
    with torch.no_grad():
        # Outside training, bitsandbytes may take another kernel, which rounds differently.
        assert loss(loaded).item() == pytest.approx(after, rel=0.02)
