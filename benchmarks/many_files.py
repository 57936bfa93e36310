"""What it costs to open very many files of one record each, against reading them.

python benchmarks/many_files.py
"""

from __future__ import annotations

import argparse
import gzip
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rounds import apart, interleaved, spread

import tfbridge
from tfbridge.records.format.writer import framed

FEATURES = {"id": tfbridge.FixedLen((), "int64")}


def write_files(directory: Path, count: int, size: int, is_compressed: bool) -> None:
    directory.mkdir()
    for number in range(count):
        frame = framed({"id": number, "x": os.urandom(size)})
        data = gzip.compress(frame, 1) if is_compressed else frame
        (directory / f"sample-{number}.tfrecord").write_bytes(data)


def read_bytes(directory: Path) -> int:
    count = 0
    for entry in os.scandir(directory):
        with open(entry.path, "rb") as file:
            count += bool(file.read())
    return count


def read_records(directory: Path) -> int:
    return sum(1 for _ in tfbridge.read_records(directory))


def open_dataset(directory: Path) -> int:
    return tfbridge.TFRecordShards(directory, FEATURES, shuffle=True).num_records


def seconds(work: Callable[[Path], int], directory: Path, count: int, cache: Path) -> float:
    """The time of `work`, after torch and the kernels have been loaded."""
    os.environ["TFBRIDGE_CACHE"] = f"{cache}-warming"
    list(tfbridge.TFRecordShards(directory / "sample-0.tfrecord", FEATURES))
    os.environ["TFBRIDGE_CACHE"] = str(cache)
    started = time.perf_counter()
    if (found := work(directory)) != count:
        raise RuntimeError(f"{work.__name__} found {found} of {count} records")
    return time.perf_counter() - started


def measure(directory: Path, count: int, rounds: int) -> None:
    cache = directory.with_suffix(".cache")

    def timed(work: Callable[[Path], int]) -> float:
        return apart(seconds, work, directory, count, cache)

    def first() -> float:
        shutil.rmtree(cache, ignore_errors=True)
        return timed(open_dataset)

    first()
    contenders = {"first": first, "again": partial(timed, open_dataset)}
    readers = {"open() and read()": read_bytes, "read_records": read_records}
    figures = interleaved(
        contenders | {n: partial(timed, own) for n, own in readers.items()}, rounds
    )
    for name, own in figures.items():
        print(f"  {name}: {spread(own)} s")
    for name in readers:
        ratios = [opening / reading for opening, reading in zip(figures["first"], figures[name])]
        print(f"  first, times {name}: {spread(ratios)}")
    stored = sum(path.stat().st_blocks * 512 for path in cache.rglob("*"))
    print(f"  the cache on the disk: {stored / count:.0f} bytes a file", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--record-bytes", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for kind in "plain", "gzip":
        with tempfile.TemporaryDirectory() as scratch:
            directory = Path(scratch, kind)
            write_files(directory, arguments.files, arguments.record_bytes, kind == "gzip")
            print(f"{arguments.files:,} {kind} files")
            measure(directory, arguments.files, arguments.rounds)


if __name__ == "__main__":
    main()
