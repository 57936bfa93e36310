"""Each block of `tfbridge` commands in the README and docs, as written, in a shell."""

import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import s3fs
from bucket import CREDENTIALS, s3_server
from corpora import as_parquet
from robots import rlds
from support import PAGES, encoded, image_records, picture, write

BLOCKS = {
    f"{page.stem}-{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.S | re.M))
    if re.search(r"^tfbridge ", block, re.M)
}


def make_inputs(with_shards):
    image, line = encoded(picture(60, 80)), json.dumps({"text": "Some words. " * 500}) + "\n"
    files = {
        **{
            f"photos/{split}/{name}/{name}.jpg": image
            for split in ("train", "val")
            for name in "ab"
        },
        "boxes.csv": b"a.jpg,0.1,0.1,0.9,0.9\n",
        "corpus.bin": np.arange(5000, dtype="<u2").tobytes(),
        "c4/part.jsonl.gz": gzip.compress(line.encode() * 50),
    }
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
    shards = ["data/train-0", "data/train/train.tfrecords", "in/part"]
    for name in shards + ["shards/train-0"] * with_shards:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write(name, image_records([image] * 256))
    write("c4-train.0", [{"text": "Some words. " * 500}])
    rlds(Path("tensorflow_datasets/bridge_dataset/1.0.0"))
    Path("tables").mkdir()
    Path("tables/a.csv").write_text("name,size\n" + "thing,1\n" * 300)
    Path("tables/a.parquet").write_bytes(as_parquet({"size": range(300)}))


@pytest.fixture(scope="module")
def bucket():
    with s3_server() as port:
        yield f"http://127.0.0.1:{port}"


@pytest.mark.usefixtures("jpegtran")
@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_the_commands_succeed(block, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    make_inputs(with_shards="tfbridge images" not in block)
    if "s3://" in block:
        endpoint = request.getfixturevalue("bucket")
        for name, value in {**CREDENTIALS, "AWS_ENDPOINT_URL": endpoint}.items():
            monkeypatch.setenv(name, value)
        store = s3fs.S3FileSystem(endpoint_url=endpoint)
        store.mkdir("corpus")
        store.put_file("data/train-0", "corpus/train-0")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    done = subprocess.run(["bash", "-ec", block], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and done.stdout, done.stderr
