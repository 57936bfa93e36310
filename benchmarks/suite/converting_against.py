"""Compare the speed of this checkout's tools and writers with that of another checkout's.

Every round runs both as whole commands, and the other one twice, for the noise.
"""

from __future__ import annotations

import functools
import io
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from generating import tables
from generating.records import VOCABULARY
from measuring.checkouts import compile_kernels, describe_speed, sides_against
from measuring.commands import run_python, tfbridge_command
from measuring.machine import inside_scratch_folder, scaled
from measuring.rounds import interleaved
from PIL import Image

from suite.converting import convert_command, windows_command

WRITER_LOOP = """
import tfbridge
with tfbridge.ShardedWriter("out/x", num_shards=1) as writer:
    for n in range(60_000):
        writer.write({"id": n, "score": n / 7, "name": "word"})
"""
_RESHARDING = ["--input-path", "table.csv", "--output-path", "out/x", "--filetype", "csv"]
# Each job's input, and its arguments to Python.
JOBS = {
    "parquet": ("table.parquet", convert_command("table.parquet")),
    "parquet-images": ("images.parquet", convert_command("images.parquet")),
    "csv": ("table.csv", convert_command("table.csv")),
    "plain-tsv": ("plain.tsv", convert_command("plain.tsv")),
    "quoted-tsv": ("quoted.tsv", convert_command("quoted.tsv")),
    "jsonl": ("table.jsonl", convert_command("table.jsonl")),
    "jsonl-text": ("more.jsonl", convert_command("more.jsonl")),
    "windows-text": ("text.jsonl", windows_command("text.jsonl")),
    "windows-ids": ("ids.bin", tfbridge_command("windows", "ids.bin", "out", "--dtype", "uint16")),
    "rebalance-csv": ("table.csv", tfbridge_command("rebalance", *_RESHARDING, "--header")),
    "images": ("photos", tfbridge_command("images", "photos", "out/x")),
    "writer": (None, ["-c", WRITER_LOOP]),
}


def run(other: Path, rounds: int = 6, only: Sequence[str] = tuple(JOBS), scale: float = 1) -> None:
    compile_kernels(other)
    with inside_scratch_folder():
        for job in only:
            source, arguments = JOBS[job]
            if source:
                write_input(source, scale)
            trials = {
                side: functools.partial(runs_per_second, arguments, checkout)
                for side, checkout in sides_against(other).items()
            }
            # Each side's first run puts its modules and the input in the page cache.
            trials["this"]()
            trials["other"]()
            speeds = interleaved(trials, rounds)
            seconds = 1 / statistics.median(speeds["this"])
            print(f"{job:<16}{seconds:>6.2f} s; {describe_speed(speeds)}")


def runs_per_second(arguments: list[str], checkout: Path) -> float:
    return 1 / run_python(arguments, checkout).seconds


def write_input(name: str, scale: float) -> None:
    """Write the input of this name, unless it exists."""
    if os.path.exists(name):
        return
    if name == "table.parquet":
        tables.write_parquet(name, scaled(1_000_000, scale))
    elif name == "table.csv":
        tables.write_csv(name, scaled(300_000, scale))
    elif name == "table.jsonl":
        tables.write_json_lines(name, scaled(300_000, scale))
    elif name == "text.jsonl":
        tables.write_text(name, 15 * scale)
    elif name == "more.jsonl":
        tables.write_text(name, 100 * scale)
    elif name in ("quoted.tsv", "plain.tsv"):
        write_input("more.jsonl", scale)
        tables.write_sentences("more.jsonl", "quoted.tsv", "plain.tsv")
    elif name == "ids.bin":
        count = scaled(200_000_000, scale, 128)
        np.random.default_rng(0).integers(0, VOCABULARY, count, np.uint16).tofile(name)
    elif name == "images.parquet":
        table = pa.table({"jpg": [make_jpeg()] * scaled(10_000, scale)})
        pyarrow.parquet.write_table(table, name, row_group_size=100, use_dictionary=False)
    else:
        write_image_folder(Path(name), scaled(3000, scale))


def make_jpeg() -> bytes:
    noise = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).resize((500, 375)).save(file, "JPEG", quality=90)
    return file.getvalue()


def write_image_folder(folder: Path, count: int) -> None:
    """Write `count` JPEGs, in a subfolder for each of ten classes."""
    jpeg = make_jpeg()
    for number in range(count):
        subfolder = folder / str(number % 10)
        subfolder.mkdir(parents=True, exist_ok=True)
        (subfolder / f"{number}.jpg").write_bytes(jpeg)
