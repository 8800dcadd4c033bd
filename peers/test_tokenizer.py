"""Our tokenizer gives the same ids as Hugging Face tokenizers."""

import json
import random
import shutil
import subprocess
import unicodedata

import pytest
from tokenizers import Tokenizer

from goldens import tokenizer as recipes
from harness import SAMPLE, VALIDATION_TEXT, build_probe


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return build_probe("tokenize", tmp_path_factory.mktemp("probe"))


@pytest.fixture(scope="module")
def trained():
    return recipes.train_models()


@pytest.fixture(scope="module")
def texts():
    # The two sides know different versions of Unicode, so draw from characters that both have.
    known = [
        chr(code)
        for code in range(0x30000)
        if unicodedata.ucd_3_2_0.category(chr(code)) not in ("Cn", "Cs", "Co")
    ]
    rng = random.Random(2)
    anything = [
        "".join(rng.choice(rng.choice([known[:2000], known, recipes.FRAGMENTS])) for _ in range(40))
        for _ in range(500)
    ]
    passage = VALIDATION_TEXT.read_text(encoding="utf-8")
    long_runs = [unit * 3000 for unit in ["a", " ", "\n", "7", "the", "\u4eca", " \n", "A"]]
    return [*recipes.TEXTS, passage, *long_runs, *recipes.random_texts(3, 2000), *anything]


def assert_same_ids(probe, folder, texts):
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    result = subprocess.run(
        [probe, folder], input=json.dumps(texts), capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    ours = json.loads(result.stdout)
    assert ours["prefix"] == recipes.prefix(reference)
    for text, got, want in zip(texts, ours["ids"], recipes.encode(reference, texts), strict=True):
        assert got == want, ascii(text[:200])


@pytest.mark.parametrize("name", recipes.kinds())
def test_kind(name, probe, trained, texts, tmp_path):
    path = tmp_path / "tokenizer.json"
    path.write_text(recipes.assemble(recipes.kinds()[name], trained))
    assert_same_ids(probe, tmp_path, texts)


def test_sample_checkpoint(probe, texts):
    assert_same_ids(probe, SAMPLE, texts)


def test_smollm2(probe, smollm2, texts, tmp_path):
    shutil.copy(smollm2 / "tokenizer.json", tmp_path)  # alone, or its class would replace its rules
    assert_same_ids(probe, tmp_path, texts)
