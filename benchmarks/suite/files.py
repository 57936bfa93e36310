"""Measure what it costs to open very many files of one record each, against reading them."""

from __future__ import annotations

import gzip
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from measuring.machine import scaled, scratch_folder
from measuring.processes import in_new_process
from measuring.rounds import interleaved, ratios, spread

import tfbridge
from tfbridge.records.format.encoding import frame_record

FILES = 100_000
RECORD_BYTES = 10_000
FEATURES = {"id": tfbridge.FixedLen((), "int64")}
STAT_BLOCK_BYTES = 512


def run(rounds: int = 5, only: Sequence[str] = ("plain", "gzip"), scale: float = 1) -> None:
    count = scaled(FILES, scale)
    for kind in only:
        with scratch_folder() as scratch:
            write_files(scratch / kind, count, RECORD_BYTES, is_compressed=kind == "gzip")
            print(f"{count:,} {kind} files")
            measure(scratch / kind, count, rounds)


def write_files(directory: Path, count: int, size: int, is_compressed: bool) -> None:
    directory.mkdir()
    for number in range(count):
        data = frame_record({"id": number, "x": os.urandom(size)})
        if is_compressed:
            data = gzip.compress(data, compresslevel=1)
        (directory / f"sample-{number}.tfrecord").write_bytes(data)


def read_bytes(directory: Path) -> int:
    count = 0
    for entry in os.scandir(directory):
        with open(entry.path, "rb") as file:
            if file.read():
                count += 1
    return count


def read_records(directory: Path) -> int:
    return sum(1 for _ in tfbridge.read_records(directory))


def open_dataset(directory: Path) -> int:
    return tfbridge.TFRecordShards(directory, FEATURES, shuffle=True).num_records


def time_work(work: Callable[[Path], int], directory: Path, count: int, cache: Path) -> float:
    """Return the seconds that `work` takes, after torch and the kernels have been loaded."""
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
        return in_new_process(time_work, work, directory, count, cache)

    def time_first_opening() -> float:
        shutil.rmtree(cache, ignore_errors=True)
        return timed(open_dataset)

    time_first_opening()
    readers = {
        "open() and read()": lambda: timed(read_bytes),
        "read_records": lambda: timed(read_records),
    }
    trials = {"first": time_first_opening, "again": lambda: timed(open_dataset), **readers}
    seconds = interleaved(trials, rounds)
    for name, times in seconds.items():
        print(f"  {name}: {spread(times)} s")
    for name in readers:
        print(f"  first, times {name}: {spread(ratios(seconds['first'], seconds[name]))}")
    stored = sum(path.stat().st_blocks * STAT_BLOCK_BYTES for path in cache.rglob("*"))
    print(f"  the cache on the disk: {stored / count:.0f} bytes a file")
