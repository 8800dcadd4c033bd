"""A model's folder gives the ids of AutoTokenizer, whichever files hold its tokenizer."""

import base64
import json
import subprocess

import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, models, normalizers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from goldens import tokenizer as recipes
from harness import VALIDATION_TEXT, build_probe
from test_tokenizer_libraries import train_sentencepiece

PASSAGE = VALIDATION_TEXT.read_text(encoding="utf-8")
TEXTS = [
    *recipes.TEXTS,
    PASSAGE,
    "<s>a</s> b <unk><|endoftext|><bos> <pad> [user] [ctl]x<new> <|reserved_token_902|><SPECIAL_3>",
    *recipes.random_texts(4, 300),
]


def token(content, **options):
    return {"content": content, "special": True, "normalized": False} | options


@pytest.fixture(scope="module")
def vocabularies():
    """The vocabulary files of each kind of tokenizer."""
    trained, kinds = recipes.train_models(), recipes.kinds()
    model = trained["bytes"]
    byte_of = {character: value for value, character in bytes_to_unicode().items()}
    ranked = [base64.b64encode(bytes(map(byte_of.get, word))).decode() for word in model["vocab"]]
    tekken = {
        "config": {
            "pattern": recipes.TEKKEN,
            "default_vocab_size": 800,
            "default_num_special_tokens": 5,
        },
        "vocab": [{"rank": rank, "token_bytes": word} for rank, word in enumerate(ranked)],
        "special_tokens": [
            {"rank": rank, "token_str": word} for rank, word in enumerate(["[U]", "[ctl]", "</s>"])
        ],
    }

    def numbered(name):
        """Return a kind's tokenizer.json, with the right ids for its added tokens."""
        return Tokenizer.from_str(recipes.assemble(kinds[name], trained)).to_str()

    unigram = train_sentencepiece(model_type="unigram", byte_fallback=True)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=unigram)
    scored = [(pieces.id_to_piece(id), pieces.get_score(id)) for id in range(len(pieces))]
    unigram_json = Tokenizer(models.Unigram(scored, unk_id=0, byte_fallback=True))
    unigram_json.normalizer = normalizers.Sequence(
        [
            normalizers.Replace(Regex(r"(?<!\n)^"), recipes.MARK),
            normalizers.Replace(Regex(" +"), recipes.MARK),
        ]
    )
    merges = "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in model["merges"])
    return {
        "bytes": {"tokenizer.json": numbered("llama3")},
        "words": {"tokenizer.json": numbered("legacy")},
        "merges": {"vocab.json": model["vocab"], "merges.txt": merges},
        "unigram-json": {"tokenizer.json": unigram_json.to_str()},
        "tiktoken": {"tokenizer.model": "".join(f"{w} {i}\n" for i, w in enumerate(ranked))},
        "tekken": {"tekken.json": tekken},
    }


# A vocabulary, the model's type, and the tokenizer's class.
MODELS = [
    *(("bytes", "llama", name) for name in ["PreTrainedTokenizerFast", "GPT2Tokenizer", None]),
    ("bytes", "llama", "GPTNeoXTokenizer"),
    ("bytes", "qwen2", "LlamaTokenizerFast"),
    ("bytes", "qwen3", None),
    ("bytes", "qwen3", "PreTrainedTokenizerFast"),
    ("bytes", "qwen3_5", None),
    ("bytes", "granite", "GPT2Tokenizer"),
    ("words", "llama", "LlamaTokenizerFast"),
    ("words", "mistral", "LlamaTokenizer"),
    ("words", "gemma2", None),
    ("merges", "llama", "GPT2Tokenizer"),
    ("merges", "qwen2", None),
    ("unigram-json", "llama", "PreTrainedTokenizerFast"),
    *(("tiktoken", "llama", name) for name in ["PreTrainedTokenizerFast", "LlamaTokenizer"]),
    ("tekken", "mistral", None),
]
# Keys for tokenizer_config.json, and further files.
SETTINGS = {
    "plain": ({}, {}),
    "bos": ({"add_bos_token": True, "bos_token": "<s>", "legacy": True}, {}),
    "no-bos": ({"add_bos_token": False, "add_prefix_space": False, "unk_token": "<unk>"}, {}),
    "prefix": ({"add_prefix_space": True, "pad_token": "<pad>", "image_token": "<new>"}, {}),
    "split": ({"split_special_tokens": True, "additional_special_tokens": ["<new>"]}, {}),
    "decoder": (
        {
            "added_tokens_decoder": {
                "901": token("<s>", rstrip=True),
                "904": token("<mask>", lstrip=True),
                "903": token("the end", special=False, normalized=True),
            },
            "eos_token": "<mask>",
            "extra_special_tokens": {"image_token": "<new>"},
        },
        {"special_tokens_map.json": {"eos_token": "[left]"}},
    ),
    "older-files": (
        {"bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": True}},
        {
            "added_tokens.json": {"[right]": 906, "cat": 905},
            "special_tokens_map.json": {
                "eos_token": {"content": "[left]", "lstrip": True},
                "additional_special_tokens": ["<new>"],
            },
        },
    ),
}


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return build_probe("tokenize", tmp_path_factory.mktemp("probe"))


def assert_same_ids(probe, folder):
    reference = AutoTokenizer.from_pretrained(folder)
    ours = json.loads(subprocess.check_output([probe, folder], input=json.dumps(TEXTS), text=True))
    assert ours["special_tokens"] == reference.special_tokens_map
    assert ours["prefix"] == recipes.prefix(reference.backend_tokenizer)
    wanted = reference(TEXTS, add_special_tokens=False).input_ids
    for text, got, want in zip(TEXTS, ours["ids"], wanted, strict=True):
        assert got == want, ascii(text[:200])


@pytest.mark.parametrize(
    ("vocabulary", "model_type", "name", "setting"),
    [(*model, setting) for model in MODELS for setting in SETTINGS],
)
def test_folder(vocabulary, model_type, name, setting, vocabularies, probe, tmp_path):
    config, others = SETTINGS[setting]
    files = vocabularies[vocabulary] | others
    files["config.json"] = {"model_type": model_type}
    files["tokenizer_config.json"] = config | ({"tokenizer_class": name} if name else {})
    for file, content in files.items():
        text = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / file).write_bytes(text.encode() if isinstance(text, str) else text)
    assert_same_ids(probe, tmp_path)


@pytest.mark.parametrize("name", ["GPT2Tokenizer", None])
@pytest.mark.parametrize(
    "model_type",
    [
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_next",
        "qwen3_vl",
        "qwen2_5_vl",
        "glm4_moe",
        "glm4_moe_lite",
        "glm_moe_dsa",
        "deepseek_v32",
        "minimax_m2",
        "gpt_oss",
        "nemotron_h",
        "phi3",
        "granite",
        "olmo2",
        "olmo3",
        "smollm3",
        "ministral3",
        "mistral3",
        "kimi_k25",
        "idefics3",
        "smolvlm",
        "gemma4",
        "muse_glimmer",
    ],
)
def test_class_of_model_type(model_type, name, vocabularies, probe, tmp_path):
    """Some model types override the class that the files name."""
    (tmp_path / "tokenizer.json").write_text(vocabularies["bytes"]["tokenizer.json"])
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    config = {"tokenizer_class": name} if name else {}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert_same_ids(probe, tmp_path)


def test_published_tokenizer(probe, smollm2):
    assert_same_ids(probe, smollm2)
