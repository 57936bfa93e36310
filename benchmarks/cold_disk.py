"""Measure a shuffled epoch whose files are not in the page cache.

    python benchmarks/cold_disk.py FOLDER_OF_JPEGS

It needs Linux, and 3 GB in a TMPDIR that is on the disk in question. The rate is compared with the
lower of two limits: the same epoch from the page cache, and the disk's own rate for the same reads.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from rounds import apart, counter, interleaved, spread
from shards import write_shards

import tfbridge

IMAGES, SMALL_RECORDS, SMALL_BYTES = 16384, 1 << 19, 2048
SMALL_SHARE = (
    1 / 32
)  # Of an epoch, so that a page seldom serves twice, as when memory is too small.
IN_FLIGHT, FRAMING = 64, 16


def drop_pages(files: list[str]) -> None:
    for path in files:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def loading(files: list[str], is_images: bool, is_dropped: bool) -> tuple[float, float]:
    """Records a second, and the bytes read from the disk for each byte of those records."""
    options = {"transform": tfbridge.ImageNet(train=True), "batch_size": 64}
    options = options if is_images else {"features": "raw", "batch_size": 256}
    dataset = tfbridge.TFRecordShards(files, shuffle=True, backend="numba", **options)
    if not is_images:
        dataset = dataset.select(np.arange(dataset.num_records) % round(1 / SMALL_SHARE) == 0)
    next(iter(dataset))
    dataset.set_epoch(1)
    if is_dropped:
        drop_pages(files)
    else:
        for path in files:
            Path(path).read_bytes()
    before, started = counter("io", "read_bytes"), time.perf_counter()
    for _ in dataset:
        pass
    rate = dataset.num_records / (time.perf_counter() - started)
    stored = sum(map(os.path.getsize, files)) * (1 if is_images else SMALL_SHARE)
    return rate, (counter("io", "read_bytes") - before) / stored


def disks_own(files: list[str], spans: np.ndarray) -> float:
    """Records a second from plain reads in a random order, with many in flight."""
    drop_pages(files)
    descriptors = [os.open(path, os.O_RDONLY) for path in files]

    def read(own: np.ndarray) -> None:
        for number, offset, size in own.tolist():
            os.pread(descriptors[number], size, offset)

    shares = np.array_split(np.random.default_rng(0).permutation(spans), IN_FLIGHT)
    started = time.perf_counter()
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        list(pool.map(read, shares))
    return len(spans) / (time.perf_counter() - started)


def spans_in(files: list[str]) -> np.ndarray:
    """A row for each record: its file's number, its offset and its size."""
    rows = []
    for number, path in enumerate(files):
        sizes = np.array([len(record) + FRAMING for record in tfbridge.read_records(path)])
        rows.append(np.column_stack([np.full(len(sizes), number), sizes.cumsum() - sizes, sizes]))
    return np.concatenate(rows)


def measure(title: str, files: list[str], is_images: bool, rounds: int) -> None:
    spans, ratios = spans_in(files)[:: 1 if is_images else round(1 / SMALL_SHARE)], []

    def dropped() -> float:
        rate, ratio = apart(loading, files, is_images, True)
        ratios.append(ratio)
        return rate

    contenders = {
        "cached": lambda: apart(loading, files, is_images, False)[0],
        "dropped": dropped,
        "the disk's own": functools.partial(apart, disks_own, files, spans),
    }
    rates = interleaved(contenders, rounds)
    if not max(ratios):
        raise SystemExit("nothing was read from a disk. Set TMPDIR to a folder on one.")
    shares = [cold / min(warm, disk) for warm, cold, disk in zip(*rates.values())]
    medians = "; ".join(f"{name} {statistics.median(own):,.0f}" for name, own in rates.items())
    print(f"{title}, records/s: {medians}")
    print(f"  share of the lower limit: {spread(shares)}; bytes read a byte: {spread(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="JPEGs, searched recursively")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as scratch:
        os.environ["TFBRIDGE_CACHE"] = scratch
        images = write_shards(args.folder, Path(scratch, "images", "train"), IMAGES)
        measure("ImageNet training", images, True, args.rounds)
        rng = np.random.default_rng(0)
        with tfbridge.ShardedWriter(f"{scratch}/small/part", num_shards=8) as writer:
            for _ in range(SMALL_RECORDS):
                writer.write(rng.bytes(SMALL_BYTES))
        measure("2 KB records", writer.paths, False, args.rounds)


if __name__ == "__main__":
    main()
