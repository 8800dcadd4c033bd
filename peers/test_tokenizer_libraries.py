"""The files of sentencepiece and tiktoken give those libraries' own ids."""

import base64
import io
import json
import shutil
import subprocess
from functools import partial

import pytest
import sentencepiece
import tiktoken
from sentencepiece import sentencepiece_model_pb2 as model_pb2
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from goldens import tokenizer as recipes
from harness import SAMPLE, VALIDATION_TEXT, build_probe

PASSAGE = VALIDATION_TEXT.read_text(encoding="utf-8")
TEXTS = [
    *recipes.TEXTS,
    PASSAGE * 3,
    *PASSAGE.splitlines(),
    *(unit * count for unit in [" ", "a", "7", "\u4eca", "the"] for count in [*range(2, 40), 3000]),
    *recipes.random_texts(5, 3000),
]


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return build_probe("tokenize", tmp_path_factory.mktemp("probe"))


def assert_same_ids(probe, folder, texts, encode):
    ours = json.loads(subprocess.check_output([probe, folder], input=json.dumps(texts), text=True))
    for text, got in zip(texts, ours["ids"], strict=True):
        assert got == encode(text), ascii(text[:200])


def train_sentencepiece(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PASSAGE.splitlines()),
        model_writer=model,
        **{"vocab_size": 900, "model_type": "bpe", "minloglevel": 2, "num_threads": 1} | options,
    )
    return model.getvalue()


LIKE_LLAMA = {
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}
SYMBOLS = ["[left]", "<|end", "<|end|>", "\ufb01", recipes.MARK * 2, recipes.MARK * 3, "\n"]
TRAININGS = {
    "defaults": {},
    "llama": LIKE_LLAMA,
    "gemma": LIKE_LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": SYMBOLS},
    "symbols": {"user_defined_symbols": SYMBOLS, "byte_fallback": True},
    "phrases": {"split_by_whitespace": False, "normalization_rule_name": "nmt_nfkc_cf"},
}


def assert_same_as_sentencepiece(probe, folder, model):
    (folder / "tokenizer.model").write_bytes(model)
    # The library never finds a control piece in text, and requant does, as transformers does.
    texts = [text.replace("<s>", "<S>").replace("<unk>", "<UNK>") for text in TEXTS]
    reference = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert_same_ids(probe, folder, texts, reference.encode)


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
@pytest.mark.parametrize("training", TRAININGS)
def test_sentencepiece(training, model_type, probe, tmp_path):
    model = train_sentencepiece(model_type=model_type, **TRAININGS[training])
    assert_same_as_sentencepiece(probe, tmp_path, model)


def test_sentencepiece_merges_by_score(probe, tmp_path):
    """Llama's runs of spaces have low ids, and share the lowest score."""
    model = model_pb2.ModelProto.FromString(train_sentencepiece(**LIKE_LLAMA))
    for index, piece in enumerate(model.pieces[259:]):
        if index % 3 == 0 or not piece.piece.strip(recipes.MARK):
            piece.score = -1e9
    assert_same_as_sentencepiece(probe, tmp_path, model.SerializeToString())


def test_validate_accepts_the_conversion_of_transformers(requant, bf16_sample, tmp_path):
    source, candidate = tmp_path / "source", tmp_path / "candidate"
    for folder in source, candidate:
        shutil.copytree(bf16_sample, folder, ignore=shutil.ignore_patterns("token*", "special*"))
    (source / "tokenizer.model").write_bytes(train_sentencepiece(**LIKE_LLAMA))
    AutoTokenizer.from_pretrained(source).save_pretrained(candidate)
    assert requant("validate", source, candidate, "--validate", "weights")["passed"]


@pytest.fixture(scope="module")
def ranks():
    byte_of = {character: value for value, character in bytes_to_unicode().items()}
    vocabulary = recipes.train_models()["bytes"]["vocab"]
    return {bytes(map(byte_of.get, word)): rank for rank, word in enumerate(vocabulary)}


def write_tiktoken(path, ranks):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    path.write_text("".join(lines))


def test_tiktoken(ranks, probe, tmp_path):
    write_tiktoken(tmp_path / "tokenizer.model", ranks)
    reference = tiktoken.Encoding(
        "llama3", pat_str=recipes.LLAMA3, mergeable_ranks=ranks, special_tokens={}
    )
    assert_same_ids(probe, tmp_path, TEXTS, reference.encode)


def write_kimi(folder, ranks):
    """Write a tokenizer as Kimi K2 has it, and return its special tokens."""
    first = len(ranks)
    named = {first: "[BOS]", first + 1: "[EOS]", first + 4: "<|end|>", first + 255: "[left]"}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {id: {"content": text} for id, text in named.items()},
    }
    write_tiktoken(folder / "tiktoken.model", ranks)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('never run')\n")
    return {named.get(id, f"<|reserved_token_{id}|>"): id for id in range(first, first + 256)}


def test_kimi(ranks, probe, tmp_path):
    special = write_kimi(tmp_path, ranks)
    reference = tiktoken.Encoding(
        "kimi", pat_str=recipes.KIMI, mergeable_ranks=ranks, special_tokens=special
    )
    texts = [*TEXTS, " a".join(special)]
    assert_same_ids(probe, tmp_path, texts, partial(reference.encode, allowed_special="all"))


def test_kimi_tokenizer_is_run_and_copied(ranks, requant, tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    shutil.copytree(SAMPLE, source, ignore=shutil.ignore_patterns("token*", "special*"))
    write_kimi(source, {token: rank for token, rank in ranks.items() if rank < 256})
    report = requant("convert", source, output, "--to", "bf16", "--samples", 1, "--seq-len", 32)
    assert report["verified"] == "forward"
    for name in "tiktoken.model", "tokenization_kimi.py":
        assert (output / name).read_bytes() == (source / name).read_bytes()
