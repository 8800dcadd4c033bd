"""Published models that requant does not run still do their tasks in transformers once quantized.

They take a gigabyte to download, so only `make conformance-architectures` runs this.
"""

import os
import shutil
import subprocess
import wave

import pytest
import torch
import transformers
from transformers import AutoProcessor, AutoTokenizer

from loaded_models import load

pytestmark = pytest.mark.skipif(not os.environ.get("PUBLISHED_MODELS"), reason="large downloads")


def fills_a_mask(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer("The capital of France is [MASK].", return_tensors="pt")
    logits = model(**text).logits[text.input_ids == tokenizer.mask_token_id]
    assert tokenizer.decode(logits.argmax(-1)) == "paris"


def ranks_sentences(model, folder):
    sentences = ["A man is eating food.", "A man eats a piece of bread.", "The market fell today."]
    text = AutoTokenizer.from_pretrained(folder)(sentences, padding=True, return_tensors="pt")
    sums = (model(**text).last_hidden_state * text.attention_mask[..., None]).sum(1)
    near, far = torch.cosine_similarity(sums[:1], sums[1:])
    assert near > 0.6 and far < 0.2


def generate(model, folder, prompt):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=8)
    return tokenizer.decode(ids[0], skip_special_tokens=True)


def translates(model, folder):
    assert "Haus ist" in generate(model, folder, "Translate English to German: The house is big.")


def continues_text(model, folder):
    assert "Thursday, Friday" in generate(model, folder, "Sunday, Monday, Tuesday, Wednesday,")


def transcribes(model, folder):
    if not shutil.which("flite"):
        pytest.skip("flite makes the speech")
    speech = folder.parent / "speech.wav"
    command = ["flite", "-voice", "rms", "-t", "The weather is nice today.", "-o", speech]
    subprocess.run(command, check=True)
    with wave.open(str(speech)) as file:
        sound = torch.frombuffer(bytearray(file.readframes(-1)), dtype=torch.int16) / 2**15
    processor = AutoProcessor.from_pretrained(folder)
    features = processor(sound.numpy(), sampling_rate=16000, return_tensors="pt")
    ids = model.generate(**features, language="en", max_new_tokens=12)
    assert "weather is nice today" in processor.decode(ids[0]).lower()


# Each has a class to load it with, a task, and the targets that transformers can run it in.
MODELS = {
    "google-bert/bert-base-uncased": ("AutoModelForMaskedLM", fills_a_mask, "nf4 fp8 int8"),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", ranks_sentences, "nf4 fp8 int8"),
    "google/flan-t5-small": ("AutoModelForSeq2SeqLM", translates, "nf4 fp8"),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", transcribes, "nf4 fp8 int8"),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", continues_text, "nf4"),
}


@pytest.mark.parametrize(
    ("name", "target"), [(name, target) for name in MODELS for target in MODELS[name][2].split()]
)
@torch.no_grad()
def test_still_does_its_task(requant, tmp_path, name, target):
    auto_class, task, _ = MODELS[name]
    requant("convert", name, tmp_path / "out", "--to", target)
    model, faults = load(getattr(transformers, auto_class), tmp_path / "out")
    # BERT's file has a pooler and a second head, which its class for masked text lacks.
    assert faults.keys() <= {"unexpected_keys"}
    assert all("pooler" in key or "cls." in key for key in faults.get("unexpected_keys", []))
    task(model, tmp_path / "out")
