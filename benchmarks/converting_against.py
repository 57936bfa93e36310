"""Compare the speed of this checkout's converters with that of another checkout's.

    python benchmarks/converting_against.py OTHER_CHECKOUT

Every round runs both as whole commands, and the other one twice: the ratio of its two runs is the
noise.
"""

from __future__ import annotations

import argparse
import csv
import functools
import io
import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from converting import convert_command, windows_command, write_table, write_text, write_text_tables
from PIL import Image
from rounds import checkouts_against, interleaved, speed_against
from tools import run

WRITER_LOOP = """
import tfbridge
with tfbridge.ShardedWriter("out/x", num_shards=1) as writer:
    for n in range(60_000):
        writer.write({"id": n, "score": n / 7, "name": "word"})
"""


def write_sentences(source: str) -> None:
    """The documents' lines as two TSVs: one as a spreadsheet quotes it, and one with no quotes."""
    with open(source, encoding="utf-8") as documents:
        texts = [json.loads(line)["text"] for line in documents]
    lines = [
        " ".join(line.split()) for text in texts for line in text.replace("\\", "").split("\n")
    ]
    rows = [("text", "label"), *((f"a {line}", len(line)) for line in lines)]
    with open("quoted.tsv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file, "excel-tab").writerows(rows)
    plain = (f"{text}\t{label}\n".replace('"', "'") for text, label in rows)
    Path("plain.tsv").write_text("".join(plain), "utf-8")


def write_images() -> None:
    """A folder of JPEGs, and a Parquet file with a column of them."""
    noise = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    Image.fromarray(noise).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
    for number in range(3000):
        Path(f"photos/{number % 10}").mkdir(parents=True, exist_ok=True)
        Path(f"photos/{number % 10}/{number}.jpg").write_bytes(file.getvalue())
    table = pa.table({"jpg": [file.getvalue()] * 10_000})
    pyarrow.parquet.write_table(table, "images.parquet", row_group_size=100, use_dictionary=False)


def write_inputs() -> dict[str, list[Any]]:
    """Write the inputs, and return the arguments to Python for each job."""
    write_table("table.parquet", 1_000_000)
    write_text_tables("table", 300_000)
    write_text("text.jsonl", 15)
    write_text("more.jsonl", 100)
    write_sentences("more.jsonl")
    write_images()
    np.random.default_rng(0).integers(0, 50_257, 200_000_000, np.uint16).tofile("ids.bin")
    command = ["-m", "tfbridge"]
    resharding = "--input-path", "table.csv", "--output-path", "out/x", "--filetype", "csv"
    return {
        "parquet": convert_command("table.parquet"),
        "parquet-images": convert_command("images.parquet"),
        "csv": convert_command("table.csv"),
        "plain-tsv": convert_command("plain.tsv"),
        "quoted-tsv": convert_command("quoted.tsv"),
        "jsonl": convert_command("table.jsonl"),
        "jsonl-text": convert_command("more.jsonl"),
        "windows-text": windows_command("text.jsonl"),
        "windows-ids": [*command, "windows", "ids.bin", "out", "--dtype", "uint16"],
        "rebalance-csv": [*command, "rebalance", *resharding, "--header"],
        "images": [*command, "images", "photos", "out/x"],
        "writer": ["-c", WRITER_LOOP],
    }


def runs_a_second(checkout: Path, arguments: list[Any]) -> float:
    os.environ["PYTHONPATH"] = str(checkout)
    return 1 / run(*arguments).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="a directory that holds another tfbridge/")
    parser.add_argument("--only", nargs="+", metavar="JOB")
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    checkouts = checkouts_against(args.other)
    with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as scratch:
        os.chdir(scratch)
        os.environ["TFBRIDGE_CACHE"] = scratch
        jobs = write_inputs()
        for name in args.only or jobs:
            timers = {
                key: functools.partial(runs_a_second, checkout, jobs[name])
                for key, checkout in checkouts.items()
            }
            timers["this"]()  # Each compiles its kernels, and the input is then in the page cache.
            timers["other"]()
            rates = interleaved(timers, args.rounds)
            seconds = 1 / statistics.median(rates["this"])
            print(f"{name:<16}{seconds:>6.2f} s; speed {speed_against(rates)}", flush=True)
        os.chdir("/")


if __name__ == "__main__":
    main()
