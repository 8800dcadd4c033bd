"""Records work-folders-v1.tar.gz. Run it as root, with the path of a requant built at fb4cd53.

Work folders name their source by path, so every path goes through /proc/self/cwd,
which holds wherever they are unpacked.
"""

import json
import random
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SAMPLE = ROOT / "testdata/tiny-llama-fp8"
ARCHIVE = ROOT / "cmd/requant/testdata/work-folders-v1.tar.gz"
CWD = "/proc/self/cwd/"
BRIEFLY = ["--samples", "1", "--seq-len", "32"]


def write_source(folder: Path) -> None:
    """A two-layer Llama of width 32 whose weights take few values, so that it compresses well."""
    shapes = {"model.embed_tokens.weight": [2048, 32], "model.norm.weight": [32]}
    for layer in range(2):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"model.layers.{layer}.{norm}.weight"] = [32]
        for linear in (
            "self_attn.q",
            "self_attn.k",
            "self_attn.v",
            "self_attn.o",
            "mlp.gate",
            "mlp.up",
            "mlp.down",
        ):
            shapes[f"model.layers.{layer}.{linear}_proj.weight"] = [32, 32]
    draw, header, data = random.Random(1), {}, b""
    for name, shape in shapes.items():
        values = (
            [1.0] * 32
            if len(shape) == 1
            else draw.choices([-0.1, 0.03, 0.08], k=shape[0] * shape[1])
        )
        stored = b"".join(struct.pack("<f", value)[2:] for value in values)
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [len(data), len(data) + len(stored)],
        }
        data += stored
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    config = {
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "vocab_size": 2048,
        "tie_word_embeddings": True,
    }
    config |= {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(SAMPLE / "tokenizer.json", folder)
    subprocess.run(
        ["touch", "--date=2026-01-01T00:00:00Z", folder / "model.safetensors"], check=True
    )
    ids = [json.dumps({"input_ids": draw.choices(range(2048), k=32)}) for _ in range(4)]
    (folder.parent / "ids.jsonl").write_text("\n".join(ids))


def record(requant: str, top: Path) -> None:
    def convert(status: int, output: str, *flags: str) -> None:
        done = subprocess.run(
            [requant, "convert", CWD + "source", CWD + output, *flags], cwd=top, check=False
        )
        assert done.returncode == status

    write_source(top / "source")
    convert(
        3,
        "stopped-awq",
        "--to",
        "awq",
        "--calibration",
        CWD + "ids.jsonl",
        *BRIEFLY,
        "--max-kl",
        "0",
    )
    convert(3, "stopped-nf4", "--to", "nf4", "--max-shard-size", "4KB", *BRIEFLY, "--max-kl", "0")

    # An overwrite that fails halfway, at a mount, with the user's files in the work folder.
    convert(0, "midway", "--to", "nf4", "--validate", "weights")
    for name in (".hg/store", "evals/scores.txt", "README.md"):
        (top / "midway" / name).parent.mkdir(exist_ok=True)
        (top / "midway" / name).write_text("the user's")
    mount = top / "midway/mount"
    mount.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", mount], check=True)
    with subprocess.Popen(["sleep", "600"], cwd=top / "midway") as shell:
        try:
            convert(1, "midway", "--to", "f32", "--validate", "weights", "--overwrite")
        finally:
            shell.kill()
            subprocess.run(["umount", mount], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(sys.argv[1], Path(scratch))
        with tarfile.open(ARCHIVE, "w:gz", format=tarfile.PAX_FORMAT) as archive:
            archive.add(scratch, ".")
