"""Write formats/tokenizer/testdata/goldens.json: what Hugging Face tokenizers makes of each kind.

The kinds share a few small trained models, and each text's ids are stored as a checksum. The
conformance tests build the same kinds and compare the ids themselves, on far more text.
Run from anywhere: python peers/goldens/tokenizer.py
"""

import json
import random
import zlib
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

Json = dict[str, Any]

GOLDENS = Path(__file__).resolve().parents[2] / "formats/tokenizer/testdata/goldens.json"
MARK = "\u2581"

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD_IN = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3 = CONTRACTIONS + "|" + LEAD_IN + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN = LLAMA3.replace("{1,3}", "")
CASED_WORDS = [f"{LEAD_IN}{UPPER}*{LOWER}+", f"{LEAD_IN}{UPPER}+{LOWER}*"]
CASED_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
TEKKEN = "|".join([*CASED_WORDS, r"\p{N}", CASED_SYMBOLS, SPACES])
O200K = "|".join(
    [*(f"{word}{CONTRACTIONS}?" for word in CASED_WORDS), r"\p{N}{1,3}", CASED_SYMBOLS, SPACES]
)
KIMI = "|".join(
    [
        r"[\p{Han}]+",
        *(
            word.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]") + CONTRACTIONS + "?"
            for word in CASED_WORDS
        ),
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        SPACES,
    ]
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|" + SPACES,
]

TEXTS = [
    "",
    " ",
    "The ferry left at ten past six, and the passengers were asleep again.",
    "  two leading spaces, three   inside, one trailing ",
    "I'm sure they'LL say it's WE'RE, 'tis 'S'd' o'clock HTTPServer parseJSON",
    "1 12 123 1234 3.14159 1,000,000 x2y \u00bd \u0663\u0664\u0665\u0666",
    "if (a <= b) {\r\n\treturn a/b; //\n\n}\n   \n  x",
    "Gr\u00fc\u00dfe, caf\u00e9 cafe\u0301 \ufb01n \u212b \u0432\u0447\u0435\u0440\u0430",
    "\u4eca\u5929\u4e0b\u96e8\u3002\u30d1\u30f3\u5c4b\u3067\u3059 "
    "\ud55c\uae00 \U0001f44d\U0001f3fd",
    "<s>after<|end|> both <mask>  sides [left] [right] cat concat cat_ <s><s> the end",
    f"{MARK}already {MARK}{MARK}marked\u00a0\u2003\u0085\x00\x7f",
]

# Whatever a rule of some kind treats specially.
FRAGMENTS = [
    *"aAeEsStTdDmM'''    \n\n\r\t0123456789.,-_/!$+<>[]",
    *"\x00\x0b\x0c\x1c\x85\xa0\xad\u180e\u2003\u200b\u200d\u2028\u3000\ufeff\ufffd",
    *"\u00e9\u00c9\u0301\u0327\u0903\u01c5\u02b0\u0130\u212a\u00b2\u2167\u0663\u24b6\u20ac",
    *"\u4eca\u5929\u3042\u30d1\u1112\u1161\ud55c\ufb01\U0001f44d\U0001d400\U00020000",
    *"\u3005\u3007\u2e80",  # Han, but a modifier, a number and a symbol
    *[MARK, "'ll", "'RE", "'ve", "the", " the", "end", "cat", "  ", "\r\n", "Server"],
    *["<s>", "<|end|>", "<|end", "<mask>", "[left]", "[right]", "<unk>", "<0x41>"],
]


def random_texts(seed: int, count: int) -> list[str]:
    """Return short texts in which every kind of character meets every other."""
    rng = random.Random(seed)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 30))) for _ in range(count)]


def train(texts: list[str], pre_tokenizer: Any, size: int, **options: Any) -> Json:
    """Return a BPE model trained on texts."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    tokenizer.train_from_iterator(texts, trainer)
    model: Json = json.loads(tokenizer.to_str())["model"]
    return model


def train_models() -> dict[str, Json]:
    """Return the shared models. Merges that span pieces make a wrong split change the ids."""
    unsplit_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = TEXTS * 4 + random_texts(0, 2000)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    byte_level = train(texts, unsplit_bytes, 900, initial_alphabet=alphabet)
    # No merge makes this token, so only ignore_merges can emit it.
    byte_level["vocab"]["\u0120passengers"] = len(byte_level["vocab"])
    fallback = ["<unk>", "<s>", *(f"<0x{value:02X}>" for value in range(256))]
    trained = {"bytes": byte_level}
    # The other models never see most scripts, and must fall back on bytes or the unknown token.
    latin = ["".join(filter(lambda character: character < "\u0400", text)) for text in texts]
    for name, by_word, special in [
        ("words", True, fallback),
        ("phrases", False, fallback[:-16]),
    ]:
        metaspace = pre_tokenizers.Metaspace(split=by_word)
        model = train(latin, metaspace, 560, special_tokens=special)
        trained[name] = model | {"unk_token": "<unk>", "byte_fallback": True, "fuse_unk": True}
    # SentencePiece learns runs of spaces, and its files hold merges as strings.
    words = trained["words"]
    words["vocab"].setdefault(MARK * 2, len(words["vocab"]))
    words["merges"] = [f"{MARK} {MARK}", *(" ".join(merge) for merge in words["merges"])]
    return trained


def split(pattern: str, behavior: str = "Isolated", invert: bool = False) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def byte_level(use_regex: bool = False, prefix: bool = False) -> Json:
    options = {"add_prefix_space": prefix, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel", **options}


def metaspace(scheme: str, by_word: bool = False) -> Json:
    return {"type": "Metaspace", "replacement": MARK, "prepend_scheme": scheme, "split": by_word}


def added(content: str, **options: bool) -> Json:
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": 0, "content": content, **flags, **options}


def kind(model: str, *steps: Json, options: Json | None = None, **sections: Any) -> Json:
    """Describe a tokenizer.json by its model's name, options for that model, and the rest."""
    sections.setdefault("added_tokens", [added("<s>", special=True), added("<|end|>")])
    if steps:
        sections["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": list(steps)}
    return {"model": model, "options": options or {}, "sections": sections}


def kinds() -> dict[str, Json]:
    text = {"Sequence": {"id": "A", "type_id": 0}}
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}

    def template(*single: Json) -> Json:
        tokens = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
        return {
            "type": "TemplateProcessing",
            "single": list(single),
            "pair": list(single),
            "special_tokens": tokens,
        }

    legacy = {
        "type": "Sequence",
        "normalizers": [
            {"type": "Prepend", "prepend": MARK},
            {"type": "Replace", "pattern": {"String": " "}, "content": MARK},
        ],
    }
    flagged = [
        added("<|end"),
        added("<|end|>"),
        added("<mask>", lstrip=True, rstrip=True),
        added("[left]", lstrip=True),
        added("[right]", rstrip=True, normalized=True),
        added("cat", single_word=True),
        added("the end", normalized=True),
        added("\u00e9", normalized=True),
    ]
    digits = {"type": "Digits", "individual_digits": True}
    punctuation = {"type": "Punctuation", "behavior": "Contiguous"}
    all_kinds = {
        "gpt2": kind("bytes", byte_level(True), post_processor=byte_level(True)),
        "gpt2-prefix": kind("bytes", byte_level(True, prefix=True)),
        "smollm": kind("bytes", digits, byte_level(True)),
        "digit-runs": kind("bytes", digits | {"individual_digits": False}, byte_level()),
        "llama3": kind(
            "bytes",
            split(LLAMA3),
            byte_level(),
            options={"ignore_merges": True},
            post_processor={
                "type": "Sequence",
                "processors": [byte_level(True), template(start, text)],
            },
        ),
        "qwen": kind("bytes", split(QWEN), byte_level(), normalizer={"type": "NFC"}),
        "tekken": kind("bytes", split(TEKKEN), byte_level(), options={"ignore_merges": True}),
        "o200k": kind("bytes", split(O200K, "Removed", invert=True), byte_level()),
        "kimi": kind("bytes", split(KIMI), byte_level(), options={"ignore_merges": True}),
        "glm": kind(
            "bytes", split(LLAMA3), byte_level(), post_processor=template(start, start, text)
        ),
        "gemma": kind(
            "phrases",
            split("", "MergedWithPrevious") | {"pattern": {"String": " "}},
            normalizer={"type": "Replace", "pattern": {"String": " "}, "content": MARK},
            post_processor=template(start, text),
        ),
        "deepseek": kind("bytes", *map(split, DEEPSEEK), byte_level()),
        "split-after-bytes": kind("bytes", punctuation, byte_level(True), digits),
        "empty-matches": kind("bytes", split(r"\d*|$"), byte_level()),
        "added-bytes": kind(
            "bytes", byte_level(True), added_tokens=flagged, normalizer={"type": "NFKD"}
        ),
        "legacy": kind("words", normalizer=legacy, post_processor=template(start, text, start)),
        "legacy-phrases": kind("phrases", normalizer=legacy, post_processor=template(text, start)),
        "added-legacy": kind("words", normalizer=legacy, added_tokens=flagged),
        "added-first": kind("words", metaspace("first"), added_tokens=flagged),
        "metaspace-split": kind("phrases", metaspace("always", by_word=True)),
        "split-then-first": kind("words", digits, metaspace("first")),
    }
    for scheme in ["first", "always", "never"]:
        all_kinds[f"metaspace-{scheme}"] = kind("words", metaspace(scheme))
    unknowns: dict[str, Json] = {
        "fused": {},
        "each": {"fuse_unk": False},
        "dropped": {"unk_token": None},
    }
    for name, options in unknowns.items():
        without_fallback = options | {"byte_fallback": False}
        all_kinds[f"unknown-{name}"] = kind("words", metaspace("first"), options=without_fallback)
    for behavior in ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"]:
        for invert in [False, True]:
            step = split(r"[\se]", behavior, invert)
            all_kinds[behavior + "-inverted" * invert] = kind("bytes", step, byte_level())
    return all_kinds


def assemble(description: Json, trained: dict[str, Json]) -> str:
    """Return the text of a kind's tokenizer.json."""
    model = trained[description["model"]] | description["options"]
    return json.dumps({"version": "1.0", **description["sections"], "model": model})


def encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]


def prefix(tokenizer: Tokenizer) -> list[int]:
    """Return the ids that the post-processor puts before a text."""
    encoding = tokenizer.encode("a e")
    return list(encoding.ids[: encoding.special_tokens_mask.index(0)])


def main() -> None:
    trained, described = train_models(), kinds()
    texts = [*TEXTS, "".join(random_texts(1, 150))]
    for description in described.values():
        tokenizer = Tokenizer.from_str(assemble(description, trained))
        spelled = (" ".join(map(str, ids)) for ids in encode(tokenizer, texts))
        description["checksums"] = [zlib.crc32(ids.encode()) for ids in spelled]
        description["prefix"] = prefix(tokenizer)
    goldens = {"texts": texts, "models": trained, "kinds": described}
    GOLDENS.write_text(json.dumps(goldens, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
