"""Data sets that pyarrow, datasets and pandas write give the windows that transformers would."""

import gzip
import json
import subprocess

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict, Features, Json, List
from pyarrow import feather
from transformers import AutoTokenizer

from harness import VALIDATION_TEXT, build_probe

COUNT, LENGTH = 24, 128
TEXTS = [line for line in VALIDATION_TEXT.read_text(encoding="utf-8").splitlines() if line.strip()]


def parquet(**options):
    return lambda table, path: pq.write_table(table, path, **options)


def pandas_json(**options):
    return lambda table, path: pd.DataFrame(table.to_pydict()).to_json(path, **options)


def save_splits(table, path):
    splits = {"test": Dataset(table.slice(9, 2)), "train": Dataset(table)}
    DatasetDict(splits).save_to_disk(path, num_shards={"test": 1, "train": 3})


def gzipped_stream(table, path):
    with gzip.open(path, "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


WRITERS = {
    "snappy.parquet": parquet(),
    "zstd.parquet": parquet(compression="zstd", row_group_size=10, write_page_index=True),
    "brotli.parquet": parquet(compression="brotli", data_page_version="2.0"),
    "pages.parquet": parquet(use_dictionary=False, data_page_size=200, write_batch_size=3),
    "datasets.parquet": lambda table, path: Dataset(table).to_parquet(path),
    "pandas.parquet.gzip": lambda table, path: table.to_pandas().to_parquet(
        path, compression="gzip"
    ),
    "table.feather": feather.write_feather,
    "stream.arrow.gz": gzipped_stream,
    "save_to_disk": save_splits,
    "datasets.jsonl": lambda table, path: Dataset(table).to_json(path),
    "pandas.json": pandas_json(),
    "records.json.gz": pandas_json(orient="records", indent=2, force_ascii=False),
}


@pytest.fixture(scope="module")
def windows_of(tmp_path_factory, smollm2):
    probe = build_probe("corpus", tmp_path_factory.mktemp("probe"))

    def run(path, count=COUNT, length=LENGTH):
        sizes = ["-count", str(count), "-length", str(length)]
        command = [probe, "-model", smollm2, "-data", path, *sizes]
        return json.loads(subprocess.check_output(command, stderr=subprocess.PIPE))

    return run


@pytest.fixture(scope="module")
def samples(smollm2):
    """A table of each kind, and the ids that it stands for."""
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in zip(TEXTS, reversed(TEXTS), strict=True)
    ]
    rendered = "".join(tokenizer.apply_chat_template(chats, tokenize=False))
    questions, answers = TEXTS, TEXTS[::-1]
    completed = "\n\n".join(map(str.__add__, questions, answers))
    preferences = {"prompt": [chat[:1] for chat in chats], "chosen": [chat[1:] for chat in chats]}
    alpaca = {"instruction": questions, "input": [""] * len(TEXTS), "output": answers}
    padded = dict(tokenizer(TEXTS, padding=True))
    numbers = {"id": list(range(len(TEXTS))), "source": ["passage"] * len(TEXTS)}
    return {
        "text": (pa.table({**numbers, "text": TEXTS}), tokenizer.encode("\n\n".join(TEXTS))),
        "chat": (pa.table({**numbers, "messages": chats}), tokenizer.encode(rendered)),
        "completions": (
            pa.table({"prompt": questions, "completion": answers}),
            tokenizer.encode(completed),
        ),
        "preferences": (pa.table(preferences), tokenizer.encode(rendered)),
        "alpaca": (pa.table(alpaca), tokenizer.encode(rendered)),
        "ids": (pa.table(padded), [i for row in tokenizer(TEXTS).input_ids for i in row]),
    }


def cut(ids):
    return [ids[start : start + LENGTH] for start in range(0, COUNT * LENGTH, LENGTH)]


@pytest.mark.parametrize("kind", ["text", "chat", "ids"])
@pytest.mark.parametrize("name", WRITERS)
def test_writer(name, kind, samples, windows_of, tmp_path):
    table, ids = samples[kind]
    WRITERS[name](table, tmp_path / name)
    assert windows_of(tmp_path / name) == {"windows": cut(ids), "notes": None}


@pytest.mark.parametrize("name", ["snappy.parquet", "table.feather"])
@pytest.mark.parametrize(
    "column_type",
    [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int32(), pa.string())],
    ids=str,
)
def test_column_type(name, column_type, samples, windows_of, tmp_path):
    table, ids = samples["text"]
    WRITERS[name](pa.table({"text": table["text"].cast(column_type)}), tmp_path / name)
    assert windows_of(tmp_path / name)["windows"] == cut(ids)


@pytest.mark.parametrize("kind", ["completions", "preferences", "alpaca"])
@pytest.mark.parametrize("name", ["snappy.parquet", "datasets.jsonl", "pandas.json"])
def test_pairs(name, kind, samples, windows_of, tmp_path):
    test_writer(name, kind, samples, windows_of, tmp_path)


@pytest.mark.parametrize("kind", ["text", "completions", "alpaca"])
@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv.gz", "\t")]
)
def test_csv(name, delimiter, kind, samples, windows_of, tmp_path):
    table, ids = samples[kind]
    table.to_pandas().to_csv(tmp_path / name, sep=delimiter)
    assert windows_of(tmp_path / name) == {"windows": cut(ids), "notes": None}


@pytest.mark.parametrize("feature", [List(Json()), Json()])
@pytest.mark.parametrize("save", ["to_parquet", "to_json", "save_to_disk"])
def test_messages_stored_as_json(save, feature, samples, windows_of, tmp_path):
    table, ids = samples["chat"]
    rows = table.select(["messages"]).to_pydict()
    path = tmp_path / {"to_json": "a.jsonl"}.get(save, "a")
    getattr(Dataset.from_dict(rows, features=Features(messages=feature)), save)(path)
    assert windows_of(path)["windows"] == cut(ids)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("kind", ["text", "chat", "ids"])
def test_every_row_group_is_read(kind, version, samples, windows_of, tmp_path):
    table, ids = samples[kind]
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=70, data_page_version=version)
    assert windows_of(tmp_path / "a.parquet", 1, 2 * len(ids))["windows"] == [ids]


def encoded(encoding):
    return {"use_dictionary": False, "column_encoding": encoding}


def typed_table(column_type, samples):
    """Return one column of a type, and the ids that it stands for."""
    if column_type == pa.string():
        table, ids = samples["text"]
        return table.select([-1]), ids
    ids = samples["ids"][1]
    rows = [ids[at : at + 37] for at in range(0, len(ids), 37)]
    return pa.table({"input_ids": pa.array(rows, pa.list_(column_type))}), ids


@pytest.mark.parametrize("page_bytes", [300, 1 << 20])
@pytest.mark.parametrize(
    ("column_type", "encoding"),
    [
        (pa.int32(), "DELTA_BINARY_PACKED"),
        (pa.string(), "DELTA_BYTE_ARRAY"),
        (pa.string(), "DELTA_LENGTH_BYTE_ARRAY"),
    ],
    ids=str,
)
def test_delta_encodings(column_type, encoding, page_bytes, samples, windows_of, tmp_path):
    table, ids = typed_table(column_type, samples)
    path = tmp_path / "a.parquet"
    pq.write_table(table, path, data_page_size=page_bytes, write_batch_size=50, **encoded(encoding))
    assert windows_of(path, 1, 2 * len(ids))["windows"] == [ids]


@pytest.mark.parametrize("name", ["DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT", "LZ4"])
def test_an_unreadable_encoding_is_named_and_the_advice_works(name, samples, windows_of, tmp_path):
    table, ids = typed_table(pa.int64(), samples)
    old, new = tmp_path / "old.parquet", tmp_path / "new.parquet"
    pq.write_table(table, old, **({"compression": "lz4"} if name == "LZ4" else encoded(name)))
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        windows_of(old)
    assert name in refusal.value.stderr.decode().split("pyarrow's defaults")[1]
    pq.write_table(pq.read_table(old), new)
    assert windows_of(new)["windows"] == cut(ids)


def test_builtin_corpus_fills_the_default(windows_of):
    assert windows_of("", 128, 512)["notes"] is None
