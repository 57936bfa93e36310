"""Time `write_batch`, `write_episodes` and `write_records` on shards, and measure their memory.

Each trial is a fresh process, timed without its start-up. tfbridge waits until its shards are on
the disk, and TensorFlow and TFDS do not. So the comparisons run twice: in /dev/shm, where neither
has to wait, and in the temporary directory. It needs 4 GB in each.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from baselines.rlds_builder import write_with_tfds
from baselines.writers import write_embeddings_with_tensorflow
from generating import robots
from measuring.machine import peak_resident_mb, scaled, scratch_folder
from measuring.processes import in_new_process
from measuring.rounds import Figures, interleaved, ratios, spread

import tfbridge

EMBEDDING_SIZE = 768
BATCH_SIZE = 256
BATCHES = 1000
SHARD_BYTES = 128 << 20
JPEG_QUALITY = 95  # TFDS's.
# How the images come and are stored, and the number of episodes for each.
EPISODES = {"arrays to PNG": 10, "arrays to JPEG": 100, "JPEG files": 300}
DOCUMENTS = 100_000
DOCUMENT_TOKENS = 512
MEMORY_ROUNDS = 3
OURS = "tfbridge"


def run(
    images: Path,
    rounds: int = 5,
    only: Sequence[str] = ("batches", "episodes", "mapping", "memory"),
    scale: float = 1,
) -> None:
    parts = {
        "batches": measure_batches,
        "episodes": functools.partial(measure_episodes, images),
        "mapping": measure_mapping,
        "memory": functools.partial(measure_memory, images),
    }
    for part in only:
        with scratch_folder() as scratch:
            parts[part](scratch, rounds, scale)


@contextlib.contextmanager
def outputs(scratch: Path) -> Iterator[dict[str, Path]]:
    """Yield a folder to write to in memory, and one on the disk."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        yield {"in memory": Path(in_memory, "out"), "on disk": scratch / "out"}


def trial(function: Callable[..., float], output: Path, *arguments: object) -> Callable[[], float]:
    """Return the function that empties `output`, and calls `function` in a new process."""

    def run_trial() -> float:
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        os.sync()
        return in_new_process(function, output, *arguments)

    return run_trial


def show(title: str, count: int, unit: str, seconds: Figures) -> None:
    """Print each contender's rate, and how many times that tfbridge's is."""
    print(f"{title}: {count / statistics.median(seconds[OURS]):,.0f} {unit} a second")
    for name in seconds:
        if name != OURS:
            ratio = spread(ratios(seconds[name], seconds[OURS]))
            print(f"  {name}: {count / statistics.median(seconds[name]):,.0f}; {ratio} times that")


def embedding_batches(count: int) -> Iterator[dict[str, np.ndarray]]:
    embeddings = np.random.default_rng(0).random((BATCH_SIZE, EMBEDDING_SIZE), np.float32)
    for number in range(count):
        yield {"id": np.arange(BATCH_SIZE) + number * BATCH_SIZE, "embedding": embeddings}


def write_batches(output: Path, count: int) -> float:
    import torch

    def write(prefix: Path, num_batches: int) -> None:
        with tfbridge.ShardedWriter(prefix, max_shard_bytes=SHARD_BYTES) as writer:
            for batch in embedding_batches(num_batches):
                writer.write_batch({key: torch.from_numpy(array) for key, array in batch.items()})

    write(output / ".start-up" / "x", 20)  # Loads the kernels.
    started = time.perf_counter()
    write(output / "x", count)
    return time.perf_counter() - started


def write_examples(output: Path, count: int) -> float:
    return write_embeddings_with_tensorflow(embedding_batches(count), output / "x")


def write_plain_bytes(output: Path, count: int) -> float:
    """Write the embeddings' bytes and nothing else, and wait for the disk."""
    started = time.perf_counter()
    with open(output / "x", "wb", buffering=0) as file:
        for batch in embedding_batches(count):
            file.write(batch["embedding"])
        os.fsync(file.fileno())
    return time.perf_counter() - started


def measure_batches(scratch: Path, rounds: int, scale: float) -> None:
    count = scaled(BATCHES, scale)
    writers = {OURS: write_batches, "an Example loop": write_examples, "bytes": write_plain_bytes}
    with outputs(scratch) as folders:
        for place, output in folders.items():
            trials = {name: trial(writer, output, count) for name, writer in writers.items()}
            show(f"write_batch, {place}", count * BATCH_SIZE, "rows", interleaved(trials, rounds))


def load_episodes(images: Path, kind: str, count: int) -> Iterator[robots.Episode]:
    files = robots.camera_images(images)
    if kind == "JPEG files":
        return robots.recorded_episodes(files, count)
    return robots.recorded_episodes(list(map(tfbridge.decode_image, files)), count)


def write_our_episodes(output: Path, images: Path, kind: str, count: int) -> float:
    episodes = load_episodes(images, kind, count)
    quality = JPEG_QUALITY if kind == "arrays to JPEG" else None
    write_episodes = tfbridge.write_episodes  # Imports it.
    started = time.perf_counter()
    write_episodes(episodes, output / "robot/1.0.0", images=robots.IMAGE_KEYS, jpeg_quality=quality)
    return time.perf_counter() - started


def write_tfds_episodes(output: Path, images: Path, kind: str, count: int) -> float:
    image_format = "png" if kind == "arrays to PNG" else "jpeg"
    return write_with_tfds(load_episodes(images, kind, count), output, image_format)


def measure_episodes(images: Path, scratch: Path, rounds: int, scale: float) -> None:
    writers = {OURS: write_our_episodes, "a TFDS builder": write_tfds_episodes}
    with outputs(scratch) as folders:
        for kind, count in EPISODES.items():
            count = scaled(count, scale)
            for place, output in folders.items():
                trials = {
                    name: trial(writer, output, images, kind, count)
                    for name, writer in writers.items()
                }
                seconds = interleaved(trials, rounds)
                show(f"write_episodes, {kind}, {place}", count * robots.STEPS, "steps", seconds)
            for name, run_trial in trials.items():
                run_trial()
                size = sum(path.stat().st_size for path in output.glob("robot/1.0.0/*"))
                print(f"  {name} wrote {size / 1e6:,.0f} MB")


def write_documents(directory: Path, count: int) -> Path:
    rng = np.random.default_rng(0)
    with tfbridge.ShardedWriter(directory / "part", max_shard_bytes=SHARD_BYTES) as writer:
        for ids in np.array_split(np.arange(count), max(count // BATCH_SIZE, 1)):
            tokens = rng.integers(50_000, size=(len(ids), DOCUMENT_TOKENS))
            writer.write_batch({"id": ids, "input_ids": tokens})
    tfbridge.build_indexes(directory)
    return directory


def shorten(example: dict[str, Any]) -> dict[str, Any]:
    return {**example, "input_ids": example["input_ids"][:-1]}


def rewrite(output: Path, source: Path, method: str) -> float:
    features = {"id": tfbridge.FixedLen((), "int64"), "input_ids": tfbridge.VarLen("int64")}
    dataset = tfbridge.TFRecordShards(source, features)
    write_records = tfbridge.write_records
    started = time.perf_counter()
    if method == "loop":
        with tfbridge.ShardedWriter(output / "x", max_shard_bytes=SHARD_BYTES) as writer:
            for example in dataset:
                writer.write(shorten(example))
    else:
        write_records(dataset, output / "x", map=shorten if method == "map" else None)
    return time.perf_counter() - started


def measure_mapping(scratch: Path, rounds: int, scale: float) -> None:
    count = scaled(DOCUMENTS, scale)
    source = write_documents(scratch / "source", count)
    methods = {OURS: "map", "a loop over ShardedWriter.write": "loop", "with no map": "copy"}
    trials = {name: trial(rewrite, scratch / "out", source, how) for name, how in methods.items()}
    show("write_records with map", count, "records", interleaved(trials, rounds))


def peak_memory_of(output: Path, function: Callable[..., float], *arguments: object) -> float:
    function(output, *arguments)
    return peak_resident_mb()


def measure_memory(images: Path, scratch: Path, rounds: int, scale: float) -> None:
    def job_of(name: str, factor: int) -> tuple[object, ...]:
        size = scale * factor
        if name == "write_batch":
            return write_batches, scaled(BATCHES // 10, size)
        if name == "write_episodes":
            return (
                write_our_episodes,
                images,
                "arrays to JPEG",
                scaled(EPISODES["arrays to JPEG"] // 2, size),
            )
        source = write_documents(scratch / f"source-{factor}", scaled(DOCUMENTS, size))
        return rewrite, source, "map"

    def describe_peak(job: tuple[object, ...]) -> str:
        run_trial = trial(peak_memory_of, scratch / "out", *job)
        return f"{spread([run_trial() for _ in range(min(rounds, MEMORY_ROUNDS))], '.0f')} MB"

    for name in "write_batch", "write_episodes", "write_records":
        small = describe_peak(job_of(name, 1))
        large = describe_peak(job_of(name, 10))
        print(f"{name}: {small}, and {large} on ten times the data")
