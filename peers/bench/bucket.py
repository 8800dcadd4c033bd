"""Conversions from a bucket to a bucket, against moving the same bytes with curl."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from bench.checkpoints import ONE_B, cached_synthetic, converted
from bench.measure import Bench, output_of
from bench.servers import LOOPBACK, cluster_tool, free_ports, running
from bench.stored import BF16, BLOCK_FP8
from bench.table import Row, cost
from harness import SAMPLE

SHAPE = replace(ONE_B, layers=8)
BUCKET, REGION = "models", "us-east-1"
ACCESS_KEY, SECRET_KEY = "AKIABENCHONLY", "secret-of-the-bench-bucket"


@dataclass(frozen=True)
class Store:
    """An S3 server, and the curl commands that move a folder's files to it and from it at once."""

    endpoint: str

    def variables(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_REGION": REGION,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def curl(self) -> list[object]:
        return [
            *["curl", "--disable", "--no-progress-meter", "--fail", "--fail-early"],
            *["--noproxy", "*", "--parallel", "--parallel-immediate", "--max-time", 300],
            *["--aws-sigv4", f"aws:amz:{REGION}:s3", "--user", f"{ACCESS_KEY}:{SECRET_KEY}"],
            *["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"],
        ]

    def upload(self, folder: Path, prefix: str) -> list[object]:
        command = self.curl()
        for file in folder.iterdir():
            command += ["--upload-file", file, f"{self.endpoint}/{BUCKET}/{prefix}/{file.name}"]
        return command

    def download(self, folder: Path, prefix: str) -> list[object]:
        """Fetch, and throw away, the objects that are named as a folder's files are."""
        command = self.curl()
        for file in folder.iterdir():
            command += ["--output", os.devnull, f"{self.endpoint}/{BUCKET}/{prefix}/{file.name}"]
        return command


def seaweed(bench: Bench) -> AbstractContextManager[Store]:
    identity = {"name": "bench", "actions": ["Admin", "Read", "Write", "List"]}
    keys = {"credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]}
    folder = bench.scratch / "seaweed"
    folder.mkdir()
    (folder / "s3.json").write_text(json.dumps({"identities": [identity | keys]}))
    services = ("master", "volume", "filer", "s3")
    names = [f"{service}.{port}" for service in services for port in ("port", "port.grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    settings = {
        **{"ip": LOOPBACK, "ip.bind": LOOPBACK, "master.telemetry": "false", "dir": folder},
        **{"master.volumeSizeLimitMB": 1024, "volume.max": 100, "s3.port.iceberg": 0},
        **{"s3": "true", "s3.config": folder / "s3.json", **ports},
        **{f"{service}.localSocket": folder / f"{service}.sock" for service in ("filer", "s3")},
    }
    store = Store(f"http://{LOOPBACK}:{ports['s3.port']}")

    def takes_objects(_output: str) -> Store:
        # The first write makes the bucket. A new server then stalls those that follow for
        # some 15 s while it makes more volumes, which must not fall into a timing.
        for _ in range(2):
            output_of(store.upload(SAMPLE, "ready"))
        return store

    flags = [f"-{key}={value}" for key, value in settings.items()]
    return running(bench, [cluster_tool("weed"), "server", *flags], takes_objects)


def s3(bench: Bench) -> Iterator[Row]:
    """0.5B with `--validate weights`. SeaweedFS shares the cores; only requant reads back."""
    with seaweed(bench) as store:
        for encoding, target in [(BLOCK_FP8, "bf16"), (BF16, "nf4")]:
            source = cached_synthetic(bench, SHAPE, encoding)
            output_of(store.upload(source, f"{target}/source"))
            places = [f"s3://{BUCKET}/{target}/{name}" for name in ("source", "output")]
            flags = ["--to", target, "--validate", "weights"]
            ours = bench.using(store.variables()).command("convert", *places, *flags)

            down = bench.process(*store.download(source, f"{target}/source"))
            up = bench.process(*store.upload(converted(bench, source, target), f"{target}/copy"))
            baseline = f"download and upload: {down.seconds:.2f} s + {up.seconds:.2f} s"
            work, plain = f"{encoding.name} to {target.upper()}", down.seconds + up.seconds
            yield Row(work, cost(ours), baseline, ours.seconds / plain, "the time")
