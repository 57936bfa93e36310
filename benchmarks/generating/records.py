"""Write records of numbers: windows of tokens, scalars, sparse ids and large arrays."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

import tfbridge

TOKENS = 128
LONG_TOKENS = 2048
VOCABULARY = 50_257
INTEGER_KEYS = [f"category_{number}" for number in range(20)]
FLOAT_KEYS = [f"measure_{number}" for number in range(20)]
SPARSE_KEYS = [f"sparse_{number}" for number in range(1000)]
_TRACK_MEASURES = "x y z length width height bbox_yaw vel_yaw velocity_x velocity_y"
# The shape and dtype of the largest features of a scenario in Waymo's motion dataset.
MOTION_FEATURES = {
    "roadgraph_samples/xyz": ((20_000, 3), "float32"),
    "roadgraph_samples/dir": ((20_000, 3), "float32"),
    "roadgraph_samples/id": ((20_000, 1), "int64"),
    "roadgraph_samples/type": ((20_000, 1), "int64"),
    "roadgraph_samples/valid": ((20_000, 1), "int64"),
    "state/future/timestamp_micros": ((128, 80), "int64"),
    "state/future/valid": ((128, 80), "int64"),
    **{f"state/future/{name}": ((128, 80), "float32") for name in _TRACK_MEASURES.split()},
}
NUM_SHARDS = 8
_DISTINCT_VALUES = 1000  # Of each scalar.
_DISTINCT_LISTS = 30  # Of each sparse feature.
_CHUNK_RECORDS = 1024
_CHUNK_TOKENS = 1 << 24


def draw_token_ids(rng: np.random.Generator, count: int) -> np.ndarray:
    """Draw ids that fall off as in a BPE vocabulary, so their varints have 1, 2 and 3 bytes."""
    return (VOCABULARY ** rng.random(count, np.float32)).astype("<u2")


def write_raw_tokens(path: str, count: int) -> None:
    """Write a file of uint16 ids."""
    rng = np.random.default_rng(0)
    with open(path, "wb") as file:
        for first in range(0, count, _CHUNK_TOKENS):
            draw_token_ids(rng, min(count - first, _CHUNK_TOKENS)).tofile(file)


def corpus_path(directory: Path) -> str:
    """Return where `write_tokens` keeps the ids of the shards in `directory`."""
    return f"{directory}.npy"


def write_tokens(directory: Path, count: int, length: int = TOKENS) -> list[str]:
    """Write `count` records of `length` ids, and return the shards' paths."""
    directory.mkdir(parents=True)
    corpus = corpus_path(directory)
    np.save(corpus, draw_token_ids(np.random.default_rng(0), count * length))
    return tfbridge.write_windows(corpus, directory, length, length, NUM_SHARDS)["files"]


def encode_entry(key: str, value: object) -> bytes:
    """Return one entry of an Example's map of features."""
    from tfbridge.example.wire import submessages

    example = tfbridge.encode_example({key: value})
    ((_, (start, stop)),) = submessages(example, (0, len(example)), 1)
    return example[start:stop]


def write_entries(directory: Path, entries: list[list[bytes]], count: int, width: int) -> list[str]:
    """Write `count` records, each with a random entry for `width` keys. Return the shards' paths.

    `entries` has those of each key. Each record has its keys in an order of its own, as protobuf's
    maps leave them.
    """
    from tfbridge.example.wire import delimited

    rng = np.random.default_rng(0)
    table = np.array(entries, object)
    with tfbridge.ShardedWriter(directory / "part", num_shards=NUM_SHARDS) as writer:
        for first in range(0, count, _CHUNK_RECORDS):
            keys = np.tile(np.arange(len(table)), (min(count - first, _CHUNK_RECORDS), 1))
            keys = rng.permuted(keys, axis=1)[:, :width]
            for row in table[keys, rng.integers(0, table.shape[1], keys.shape)].tolist():
                writer.write(delimited(1, b"".join(row)))
    return writer.paths


def write_scalars(directory: Path, count: int) -> list[str]:
    """Write `count` records of scalars, and return the shards' paths."""
    rng = np.random.default_rng(0)
    entries = []
    for key in INTEGER_KEYS:
        integers = (10 ** rng.uniform(0, 7, _DISTINCT_VALUES)).astype(int)
        entries.append([encode_entry(key, value) for value in integers.tolist()])
    for key in FLOAT_KEYS:
        floats = rng.normal(size=_DISTINCT_VALUES)
        entries.append([encode_entry(key, value) for value in floats.tolist()])
    return write_entries(directory, entries, count, width=len(entries))


def write_sparse_ids(directory: Path, count: int) -> list[str]:
    """Write `count` records, each with 1 to 3 ids for half of the keys. Return the paths."""
    rng = np.random.default_rng(0)
    entries = []
    for key in SPARSE_KEYS:
        lengths = rng.integers(1, 4, _DISTINCT_LISTS)
        entries.append([encode_entry(key, rng.integers(0, 10**6, length)) for length in lengths])
    return write_entries(directory, entries, count, width=len(entries) // 2)


def write_motion(directory: Path, count: int) -> list[str]:
    """Write `count` records with the `MOTION_FEATURES`, and return the shards' paths.

    A fifth of the ids, types and times are -1, which takes ten bytes. They are scattered, which
    is harder to decode than the runs of padding in the real data.
    """
    rng = np.random.default_rng(0)
    limits = {"id": 1000, "type": 20, "valid": 2, "timestamp_micros": 9_000_000}

    def draw(key: str, size: int) -> np.ndarray:
        name = key.rpartition("/")[2]
        if name not in limits:
            return rng.random(size, np.float32)
        integers = rng.integers(0, limits[name], size)
        if name != "valid":
            integers[rng.random(size) < 0.2] = -1
        return integers

    sizes = {key: math.prod(shape) for key, (shape, _) in MOTION_FEATURES.items()}
    with tfbridge.ShardedWriter(directory / "part", num_shards=NUM_SHARDS) as writer:
        for _ in range(count):
            writer.write({key: draw(key, size) for key, size in sizes.items()})
    return writer.paths
