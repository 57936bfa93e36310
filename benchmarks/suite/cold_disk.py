"""Measure a shuffled epoch whose files are not in the page cache.

It needs Linux, and 3 GB in a TMPDIR that is on the disk in question. The rate is compared with the
lower of two limits: the same epoch from the page cache, and the disk's own rate for the same reads.
"""

from __future__ import annotations

import functools
import os
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from generating.images import write_image_shards
from measuring.machine import read_counter, scaled, scratch_folder
from measuring.processes import in_new_process
from measuring.rounds import interleaved, ratios, spread

import tfbridge

IMAGES = 16384
SMALL_RECORDS = 1 << 19
SMALL_BYTES = 2048
# Only every so many are read, so that a page seldom serves twice, as when memory is too small.
SMALL_STRIDE = 32
READS_IN_FLIGHT = 64
FRAMING_BYTES = 16


class Epoch(NamedTuple):
    records_per_second: float
    read_amplification: float  # Bytes from the disk, for each byte of the records.


def run(
    images: Path, rounds: int = 9, only: Sequence[str] = ("images", "small"), scale: float = 1
) -> None:
    with scratch_folder() as scratch:
        if "images" in only:
            files = write_image_shards(images, scratch / "images", scaled(IMAGES, scale, 64))
            measure("ImageNet training", files, is_images=True, rounds=rounds)
        if "small" in only:
            rng = np.random.default_rng(0)
            with tfbridge.ShardedWriter(scratch / "small" / "part", num_shards=8) as writer:
                for _ in range(scaled(SMALL_RECORDS, scale, SMALL_STRIDE)):
                    writer.write(rng.bytes(SMALL_BYTES))
            measure("2 KB records", writer.paths, is_images=False, rounds=rounds)


def drop_pages(files: list[str]) -> None:
    for path in files:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_epoch(files: list[str], is_images: bool, is_cold: bool) -> Epoch:
    record_bytes = sum(map(os.path.getsize, files))
    open_dataset = functools.partial(tfbridge.TFRecordShards, files, shuffle=True, backend="numba")
    if is_images:
        dataset = open_dataset(transform=tfbridge.ImageNet(train=True), batch_size=64)
    else:
        whole = open_dataset(features="raw", batch_size=256)
        dataset = whole.select(np.arange(whole.num_records) % SMALL_STRIDE == 0)
        record_bytes /= SMALL_STRIDE
    next(iter(dataset))
    dataset.set_epoch(1)
    if is_cold:
        drop_pages(files)
    else:
        for path in files:
            Path(path).read_bytes()

    before = read_counter("io", "read_bytes")
    started = time.perf_counter()
    for _ in dataset:
        pass
    rate = dataset.num_records / (time.perf_counter() - started)
    return Epoch(rate, (read_counter("io", "read_bytes") - before) / record_bytes)


def time_plain_reads(files: list[str], spans: np.ndarray) -> float:
    """Return records a second from plain reads in a random order, with many in flight."""
    drop_pages(files)
    descriptors = [os.open(path, os.O_RDONLY) for path in files]

    def read(share: np.ndarray) -> None:
        for number, offset, size in share.tolist():
            os.pread(descriptors[number], size, offset)

    shares = np.array_split(np.random.default_rng(0).permutation(spans), READS_IN_FLIGHT)
    started = time.perf_counter()
    with ThreadPoolExecutor(READS_IN_FLIGHT) as pool:
        list(pool.map(read, shares))
    return len(spans) / (time.perf_counter() - started)


def find_spans(files: list[str]) -> np.ndarray:
    """Return a row for each record: its file's number, its offset and its size."""
    tables = []
    for number, path in enumerate(files):
        sizes = np.array([len(record) + FRAMING_BYTES for record in tfbridge.read_records(path)])
        offsets = sizes.cumsum() - sizes
        tables.append(np.column_stack([np.full(len(sizes), number), offsets, sizes]))
    return np.concatenate(tables)


def measure(title: str, files: list[str], is_images: bool, rounds: int) -> None:
    spans = find_spans(files)
    if not is_images:
        spans = spans[::SMALL_STRIDE]
    epoch = functools.partial(time_epoch, files, is_images)
    trials = {
        "cached": lambda: in_new_process(functools.partial(epoch, is_cold=False)),
        "dropped": lambda: in_new_process(functools.partial(epoch, is_cold=True)),
        "disk": lambda: in_new_process(time_plain_reads, files, spans),
    }
    results = interleaved(trials, rounds)
    cached, _ = zip(*results["cached"])
    dropped, amplifications = zip(*results["dropped"])
    disk = results["disk"]
    if not max(amplifications):
        raise SystemExit("nothing was read from a disk. Set TMPDIR to a folder on one.")
    limits = list(map(min, cached, disk))
    print(
        f"{title}, records/s: cached {statistics.median(cached):,.0f}; "
        f"dropped {statistics.median(dropped):,.0f}; the disk's own {statistics.median(disk):,.0f}"
    )
    print(f"  share of the lower limit: {spread(ratios(dropped, limits))}")
    print(f"  bytes read a byte: {spread(amplifications)}")
