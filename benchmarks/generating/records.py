"""Write small records: windows of tokens, and rows of scalars."""

from __future__ import annotations

from pathlib import Path

import numpy as np

import tfbridge

TOKENS = 128
LONG_TOKENS = 2048
VOCABULARY = 50_257
INTEGER_KEYS = [f"category_{number}" for number in range(20)]
FLOAT_KEYS = [f"measure_{number}" for number in range(20)]
NUM_SHARDS = 8
_DISTINCT_VALUES = 1000  # Of each scalar.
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


def write_scalars(directory: Path, count: int) -> list[str]:
    """Write `count` records of scalars, and return the shards' paths.

    Each record has its keys in an order of its own, as protobuf's maps leave them.
    """
    from tfbridge.example.wire import delimited, submessages

    def encode_entry(key: str, value: float) -> bytes:
        example = tfbridge.encode_example({key: value})
        ((_, (start, stop)),) = submessages(example, (0, len(example)), 1)
        return example[start:stop]

    rng = np.random.default_rng(0)
    entries = []
    for key in INTEGER_KEYS:
        integers = (10 ** rng.uniform(0, 7, _DISTINCT_VALUES)).astype(int)
        entries.append([encode_entry(key, value) for value in integers.tolist()])
    for key in FLOAT_KEYS:
        floats = rng.normal(size=_DISTINCT_VALUES)
        entries.append([encode_entry(key, value) for value in floats.tolist()])

    key_orders = rng.permuted(np.tile(np.arange(len(entries)), (count, 1)), axis=1)
    choices = rng.integers(0, _DISTINCT_VALUES, key_orders.shape)
    rows = np.array(entries, object)[key_orders, choices]
    with tfbridge.ShardedWriter(directory / "part", num_shards=NUM_SHARDS) as writer:
        for row in rows.tolist():
            writer.write(delimited(1, b"".join(row)))
    return writer.paths
