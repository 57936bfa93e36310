"""Measure streaming from a bucket, the bytes that a rank reads, planning, and larger datasets.

It needs Linux, two cores and 4 GB of temporary space.
"""

from __future__ import annotations

import functools
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import psutil
from bucket import CREDENTIALS, Proxy, s3_server
from generating.images import write_image_shards
from measuring.machine import read_counter, scaled, scratch_folder
from measuring.processes import in_new_process
from measuring.rounds import interleaved, ratios, spread

import tfbridge
from tfbridge.plan.range_sequence import RangeSequence
from tfbridge.plan.schedule import EpochPlan, Schedule
from tfbridge.plan.stream import StreamPlan

REMOTE_IMAGES = 16_384
REMOTE_SHARDS = 128
REQUEST_DELAY_SECONDS = 0.02

RANKS = 8
UNEVEN_SHARDS = 67  # Not a multiple of RANKS.

PLANNED_RECORDS = 10**9
PLANNED_SHARDS = 100_000
PLANNED_BATCH_SIZE = 256
PLANNED_RANK = 777
PLANNED_RANKS = 1024
PLANNED_WINDOW = 1 << 16

FEW_RECORDS = 10**6
IDS_PER_RECORD = 8
GROWTH_BATCH_SIZE = 4096
WARM_UP_BATCHES = 20
TIMED_BATCHES = 200
BARE_READS = 500_000
BARE_READ_BYTES = 56


def run(
    images: Path,
    rounds: int = 5,
    only: Sequence[str] = ("planning", "bytes-read", "growth", "remote"),
    scale: float = 1,
) -> None:
    for part in only:
        with scratch_folder() as scratch:
            if part == "planning":
                measure_planning()
            elif part == "bytes-read":
                measure_bytes_read(images, scratch, scale)
            elif part == "growth":
                measure_growth(scratch, rounds, scale)
            else:
                measure_remote(images, scratch, rounds, scale)


def time_image_epoch(paths: str, shuffle: bool | str, core: int) -> tuple[float, float]:
    """Return images a second over a whole epoch on one core, and the seconds to its first batch."""
    os.sched_setaffinity(0, {core})
    recipe = tfbridge.ImageNet(train=True)
    dataset = tfbridge.TFRecordShards(paths, transform=recipe, batch_size=64, shuffle=shuffle)
    started = time.perf_counter()
    arrivals = [time.perf_counter() - started for _ in dataset]
    return dataset.num_records / arrivals[-1], arrivals[0]


def upload(port: int, directory: Path) -> str:
    """Copy a folder to a bucket of its name, and return the bucket's URL."""
    import s3fs

    s3 = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}")
    s3.mkdir(directory.name)
    for path in directory.iterdir():
        s3.pipe_file(f"{directory.name}/{path.name}", path.read_bytes())
    return f"s3://{directory.name}"


def measure_remote(images: Path, scratch: Path, rounds: int, scale: float) -> None:
    """Compare streaming from S3 with local files.

    The server gets a core of its own, as a real one takes none of the trainer's.
    """
    directory = scratch / "images"
    count = scaled(REMOTE_IMAGES, scale, REMOTE_SHARDS)
    write_image_shards(images, directory, count, REMOTE_SHARDS)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    with s3_server() as port, Proxy(port, REQUEST_DELAY_SECONDS) as proxy:
        os.environ.update(CREDENTIALS, AWS_ENDPOINT_URL=proxy.url)
        url = upload(port, directory)
        trials = {
            "local": lambda: in_new_process(time_image_epoch, str(directory), True, max(cores)),
            "remote": lambda: in_new_process(time_image_epoch, url, "stream", max(cores)),
        }
        results = interleaved(trials, rounds)
    os.sched_setaffinity(0, cores)
    local, _ = zip(*results["local"])
    remote, first_batch = zip(*results["remote"])
    print(
        f"streaming from S3: {statistics.median(remote):.0f} images/s against "
        f"{statistics.median(local):.0f} locally, {spread(ratios(remote, local))} times; "
        f"first batch after {statistics.median(first_batch):.2f} s"
    )


def measure_bytes_read(images: Path, scratch: Path, scale: float) -> None:
    def report(name: str, files: list[str], shuffle: bool | str) -> None:
        tfbridge.TFRecordShards(files, "raw")  # Builds the indexes.
        fair_share = sum(map(os.path.getsize, files)) / RANKS
        shares = []
        for rank in range(RANKS):
            before = read_counter("io", "rchar")
            for _ in tfbridge.TFRecordShards(
                files, "raw", batch_size=64, shuffle=shuffle, rank=rank, world_size=RANKS
            ):
                pass
            shares.append((read_counter("io", "rchar") - before) / fair_share)
        print(f"bytes read by each of 8 ranks, times an eighth; {name}: {spread(shares)}")

    count = max(scaled(4000, scale), UNEVEN_SHARDS)
    plain = write_image_shards(images, scratch / "plain", count, UNEVEN_SHARDS)
    gzipped = tfbridge.rebalance(plain, scratch / "gzip" / "train", UNEVEN_SHARDS, suffix=".gz")
    report("plain, global shuffle", plain, True)
    report("plain, streaming", plain, "stream")
    report("gzip, streaming", gzipped["files"], "stream")


def draw_shard_counts() -> np.ndarray:
    shares = np.full(PLANNED_SHARDS, 1 / PLANNED_SHARDS)
    return np.random.default_rng(0).multinomial(PLANNED_RECORDS, shares)


def plan_first_batch(counts: np.ndarray, is_stream: bool) -> None:
    """Go from the shards' record counts to the records and shards of a rank's first batch."""
    bounds = np.concatenate([[0], np.cumsum(counts)])
    schedule = Schedule(int(bounds[-1]), PLANNED_BATCH_SIZE, "repeat", PLANNED_RANK, PLANNED_RANKS)
    if is_stream:
        shards = RangeSequence.between(bounds).shuffled(np.uint64(1))
        plan = StreamPlan(schedule, [shards], PLANNED_WINDOW, 0, 0)
    else:
        plan = EpochPlan(schedule, True, 0, 0)
    records = plan.indices(range(1)).records
    assert len(set(records)) == len(np.searchsorted(bounds, records)) == PLANNED_BATCH_SIZE


def time_planning(is_stream: bool) -> float:
    counts = draw_shard_counts()
    started = time.perf_counter()
    plan_first_batch(counts, is_stream)
    return time.perf_counter() - started


def trace_planning(is_stream: bool) -> int:
    """Return the most bytes that planning allocates."""
    counts = draw_shard_counts()
    tracemalloc.start()
    plan_first_batch(counts, is_stream)
    _, peak = tracemalloc.get_traced_memory()
    return peak


def measure_planning() -> None:
    for name, is_stream in {"global shuffle": False, "streaming": True}.items():
        seconds = in_new_process(time_planning, is_stream)
        peak = in_new_process(trace_planning, is_stream)
        print(f"planning 10^9 records, {name}: {seconds * 1e3:.0f} ms, {peak / 1e6:.1f} MB")


def time_small_records(directory: Path, workers: int, batch_size: int) -> tuple[float, int]:
    """Return records a second early in an epoch, and the proportional memory of all processes."""
    features = {"input_ids": tfbridge.VarLen("int64")}
    dataset = tfbridge.TFRecordShards(directory, features, batch_size=batch_size, shuffle=True)
    for step, _ in enumerate(tfbridge.Loader(dataset, workers)):
        if step == WARM_UP_BATCHES:
            started = time.perf_counter()
        if step == WARM_UP_BATCHES + TIMED_BATCHES:
            rate = TIMED_BATCHES * batch_size / (time.perf_counter() - started)
            processes = [psutil.Process(), *psutil.Process().children()]
            return rate, sum(process.memory_full_info().pss for process in processes)
    raise SystemExit("the epoch is too short")


def time_bare_reads(directory: Path) -> float:
    """Return random reads a second, with nothing else. Larger files suit the CPU's caches less."""
    import numba

    from tfbridge.backends.numba.primitives.calls import address_of, pread

    @numba.njit
    def read(address: int, descriptors: np.ndarray, offsets: np.ndarray, rows: np.ndarray) -> int:
        total = 0
        for i in range(len(offsets)):
            arguments = (descriptors[i], rows[i].ctypes.data, BARE_READ_BYTES, offsets[i])
            total += pread(address, arguments)
        return total

    rng = np.random.default_rng(0)
    files = list(directory.iterdir())
    smallest = min(path.stat().st_size for path in files)
    offsets = rng.integers(0, smallest - BARE_READ_BYTES, BARE_READS)
    descriptors = rng.choice([os.open(path, os.O_RDONLY) for path in files], BARE_READS)
    rows = np.ones((BARE_READS, BARE_READ_BYTES), np.uint8)
    address = address_of("pread", None)
    read(address, descriptors, offsets[:1], rows)  # Compiles it.
    started = time.perf_counter()
    assert read(address, descriptors, offsets, rows) == rows.size
    return BARE_READS / (time.perf_counter() - started)


def write_small_records(directory: Path, count: int) -> Path:
    corpus = directory.with_suffix(".bin")
    np.random.default_rng(0).integers(0, 50_000, count * IDS_PER_RECORD, np.uint16).tofile(corpus)
    tfbridge.write_windows(corpus, directory, IDS_PER_RECORD, IDS_PER_RECORD, 64, dtype="uint16")
    tfbridge.build_indexes(directory)
    return directory


def measure_growth(scratch: Path, rounds: int, scale: float) -> None:
    count = scaled(FEW_RECORDS, scale, 1000)
    batch_size = max(count * GROWTH_BATCH_SIZE // FEW_RECORDS, 1)
    directories = {
        "few": write_small_records(scratch / "few", count),
        "many": write_small_records(scratch / "many", 10 * count),
    }

    def on_both(function: Callable, *arguments: object) -> dict[str, list]:
        trials = {
            name: functools.partial(in_new_process, function, directory, *arguments)
            for name, directory in directories.items()
        }
        return interleaved(trials, rounds)

    bare = on_both(time_bare_reads)
    slowing = spread(ratios(bare["many"], bare["few"]))
    print(f"ten times the records, system calls alone: {slowing} times")
    for workers in 0, 2:
        results = on_both(time_small_records, workers, batch_size)
        few_rates, few_bytes = zip(*results["few"])
        many_rates, many_bytes = zip(*results["many"])
        bytes_per_record = np.subtract(many_bytes, few_bytes) / (9 * count)
        print(
            f"ten times the records, {workers} workers: {statistics.median(many_rates):,.0f} "
            f"records/s, {spread(ratios(many_rates, few_rates))} times; "
            f"bytes for each further record: {spread(bytes_per_record)}"
        )
