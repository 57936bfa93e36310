"""Streaming from a bucket, the bytes that a rank reads, planning, and ten times the records.

    python benchmarks/scale.py FOLDER_OF_JPEGS [--only PART]

It needs Linux, two cores and 4 GB of temporary space.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import Any

import numba
import numpy as np
from bucket import CREDENTIALS, Proxy, s3_server
from rounds import apart, spread
from shards import write_shards

import tfbridge
from tfbridge.backends.numba.primitives.calls import address_of, pread
from tfbridge.plan.range_sequence import RangeSequence
from tfbridge.plan.schedule import EpochPlan, Schedule
from tfbridge.plan.stream import StreamPlan

IMAGES, DELAY = 16_384, 0.02


def image_epoch(paths: str, shuffle: Any, cores: set[int]) -> tuple[float, float]:
    """Images a second over a whole epoch, and the seconds to its first batch."""
    os.sched_setaffinity(0, cores)
    recipe = tfbridge.ImageNet(train=True)
    dataset = tfbridge.TFRecordShards(paths, transform=recipe, batch_size=64, shuffle=shuffle)
    started = time.perf_counter()
    arrivals = [time.perf_counter() - started for _ in dataset]
    return dataset.num_records / arrivals[-1], arrivals[0]


def upload(port: int, directory: Path) -> str:
    import s3fs

    s3 = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}")
    s3.mkdir(directory.name)
    for path in directory.iterdir():
        s3.pipe_file(f"{directory.name}/{path.name}", path.read_bytes())
    return f"s3://{directory.name}"


def remote(images: Path, scratch: Path, rounds: int) -> None:
    """The server gets a core of its own, as a real one takes none of the trainer's."""
    write_shards(images, scratch / "images" / "train", IMAGES, 128)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    with s3_server() as port, Proxy(port, DELAY) as proxy:
        os.environ.update(CREDENTIALS, AWS_ENDPOINT_URL=proxy.url)
        cases = [(str(scratch / "images"), True), (upload(port, scratch / "images"), "stream")]
        rows = []
        for number in range(rounds):
            step = -1 if number % 2 else 1
            rows.append([apart(image_epoch, *case, {max(cores)}) for case in cases[::step]][::step])
    os.sched_setaffinity(0, cores)
    (local, _), (streamed, first) = np.array(rows).transpose(1, 2, 0)
    print(
        f"streaming from S3: {np.median(streamed):.0f} images/s against {np.median(local):.0f} "
        f"locally, {spread(streamed / local)} times; first batch after {np.median(first):.2f} s"
    )


def bytes_read(images: Path, scratch: Path, _: int) -> None:
    def counter() -> int:
        return int(Path("/proc/self/io").read_text().split()[1])

    plain = write_shards(images, scratch / "plain" / "train", 4000, 67)
    packed = tfbridge.rebalance(plain, scratch / "packed" / "train", 67, suffix=".gz")["files"]
    for name, files, shuffle in (
        ("plain, global shuffle", plain, True),
        ("plain, streaming", plain, "stream"),
        ("gzip, streaming", packed, "stream"),
    ):
        tfbridge.TFRecordShards(files, "raw")
        ratios = []
        for rank in range(8):
            before, options = counter(), {"shuffle": shuffle, "rank": rank, "world_size": 8}
            sum(1 for _ in tfbridge.TFRecordShards(files, "raw", batch_size=64, **options))
            ratios.append((counter() - before) * 8 / sum(map(os.path.getsize, files)))
        print(f"bytes read by each of 8 ranks, times an eighth; {name}: {spread(ratios)}")


def first_batch(is_stream: bool, is_traced: bool) -> float:
    counts = np.random.default_rng(0).multinomial(10**9, np.full(100_000, 1e-5))
    if is_traced:
        tracemalloc.start()
    started = time.perf_counter()
    bounds = np.concatenate([[0], np.cumsum(counts)])
    schedule = Schedule(int(bounds[-1]), 256, "repeat", 777, 1024)
    if is_stream:
        plan: Any = StreamPlan(
            schedule, [RangeSequence.between(bounds).shuffled(np.uint64(1))], 1 << 16, 0, 0
        )
    else:
        plan = EpochPlan(schedule, True, 0, 0)
    records = plan.indices(range(1)).records
    assert len(set(records)) == len(np.searchsorted(bounds, records)) == 256
    return tracemalloc.get_traced_memory()[1] if is_traced else time.perf_counter() - started


def planning(*_: Any) -> None:
    for name, is_stream in ("global shuffle", False), ("streaming", True):
        seconds, peak = (apart(first_batch, is_stream, is_traced) for is_traced in (False, True))
        print(f"planning 10^9 records, {name}: {seconds * 1e3:.0f} ms, {peak / 1e6:.1f} MB")


def small_records(directory: Path, workers: int) -> tuple[float, int]:
    """Records a second over the first million, and the proportional memory of all processes."""
    import psutil

    features = {"input_ids": tfbridge.VarLen("int64")}
    dataset = tfbridge.TFRecordShards(directory, features, batch_size=4096, shuffle=True)
    for step, _ in enumerate(tfbridge.Loader(dataset, workers)):
        if step == 20:
            started = time.perf_counter()
        if step == 220:
            rate, me = 200 * 4096 / (time.perf_counter() - started), psutil.Process()
            return rate, sum(own.memory_full_info().pss for own in [me, *me.children()])
    raise SystemExit("the epoch is too short")


def bare_reads(directory: Path) -> float:
    """Random reads a second, with nothing else: larger files suit the processor's caches less."""
    files, rng, count = list(directory.iterdir()), np.random.default_rng(0), 500_000
    descriptors = np.array([os.open(path, os.O_RDONLY) for path in files])
    offsets = rng.integers(0, min(path.stat().st_size for path in files) - 64, count)
    chosen, into, address = (
        rng.choice(descriptors, count),
        np.ones((count, 56), "u1"),
        address_of("pread", None),
    )

    @numba.njit
    def read(address: int, descriptors: Any, offsets: Any, into: Any) -> int:
        total = 0
        for row in range(len(offsets)):
            total += pread(address, (descriptors[row], into[row].ctypes.data, 56, offsets[row]))
        return total

    read(address, chosen, offsets[:1], into)
    started = time.perf_counter()
    assert read(address, chosen, offsets, into) == into.size
    return count / (time.perf_counter() - started)


def growth(_: Path, scratch: Path, rounds: int) -> None:
    sizes = 10**6, 10**7
    for size in sizes:
        np.random.default_rng(0).integers(0, 50_000, size * 8, np.uint16).tofile(
            scratch / "ids.bin"
        )
        tfbridge.write_windows(scratch / "ids.bin", scratch / str(size), 8, 8, 64, dtype="uint16")
        tfbridge.build_indexes(scratch / str(size))
    bare = np.array([[apart(bare_reads, scratch / str(n)) for n in sizes] for _ in range(rounds)])
    print(f"ten times the records, system calls alone: {spread(bare[:, 1] / bare[:, 0])} times")
    for workers in 0, 2:
        rows = []
        for number in range(rounds):
            step = -1 if number % 2 else 1
            rows.append(
                [apart(small_records, scratch / str(n), workers) for n in sizes[::step]][::step]
            )
        (few, few_bytes), (many, many_bytes) = np.array(rows).transpose(1, 2, 0)
        print(
            f"ten times the records, {workers} workers: {np.median(many):,.0f} records/s, "
            f"{spread(many / few)} times; bytes for each further record: "
            f"{spread((many_bytes - few_bytes) / (sizes[1] - sizes[0]))}"
        )


def main() -> None:
    parts = {part.__name__: part for part in (planning, bytes_read, growth, remote)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as scratch:
            os.environ["TFBRIDGE_CACHE"] = f"{scratch}/cache"
            parts[name](options.images, Path(scratch), options.rounds)


if __name__ == "__main__":
    main()
