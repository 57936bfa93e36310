"""One shard's column, and its stored form (see docs/views.md)."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Array, Bytes, object_array, run_bounds, split_runs
from tfbridge.features.fields import Field
from tfbridge.records.format.checksums import with_checksum, without_checksum

DAMAGED = -1  # In place of a record's count.
# What a key is stored as: a dtype, and whether that is of a feature list.
Kind = tuple[str, bool]
KINDS = [(dtype, is_list) for is_list in (False, True) for dtype in ("int64", "float32", "bytes")]

_MAGIC, _VERSION = b"TFBCOLMN", 1
_PREAMBLE = struct.Struct("<8sI16s16sI5Q")
_DTYPES = "<i4", "<i4", "<i4", "<i4", "u1"


class ShardColumn(NamedTuple):
    """A key's values in consecutive records. The last three are empty where only lengths are kept.

    `kind` is None if no record has the key.
    """

    kind: Kind | None
    counts: Array  # Each record's values, or steps of a feature list.
    num_bytes: Array  # Each record's total, for a feature of bytes. Otherwise 0.
    step_lengths: Array = np.empty(0, "<i4")
    sizes: Array = np.empty(0, "<i4")  # Of each bytes value.
    data: Bytes = np.empty(0, np.uint8)

    @classmethod
    def joined(cls, parts: Sequence[ShardColumn]) -> ShardColumn:
        """The records of `parts` end to end. Those that have a kind must agree on it."""
        pieces: Any = zip([np.empty(0, dtype) for dtype in _DTYPES], *(own[1:] for own in parts))
        arrays = (np.concatenate(own, dtype=own[0].dtype) for own in pieces)
        return cls(next((own.kind for own in parts if own.kind), None), *arrays)

    def field(self, kind: Kind) -> Field:
        """Its values, of which a damaged record has none."""
        dtype, is_list = kind
        levels = (np.maximum(self.counts, 0), self.step_lengths)[: 1 + is_list]
        if dtype == "bytes":
            values = object_array(split_runs(self.data.tobytes(), self.sizes))
        else:
            values = np.frombuffer(self.data, np.dtype(dtype).newbyteorder("<"))
        return Field(values, tuple(own.astype(np.int64) for own in levels))


def serialize(fingerprint: bytes, name: bytes, column: ShardColumn) -> bytes:
    """The stored form of the column that has this 16-byte `name`, in a shard."""
    kind = KINDS.index(column.kind) + 1 if column.kind else 0
    parts = [array.astype(dtype).tobytes() for array, dtype in zip(column[1:], _DTYPES)]
    preamble = _PREAMBLE.pack(_MAGIC, _VERSION, fingerprint, name, kind, *map(len, parts))
    return with_checksum(b"".join([preamble, *parts]))


def deserialize(fingerprint: bytes, name: bytes, data: bytes) -> ShardColumn | None:
    """A stored column, or None if it is damaged, or of another file, key or version."""
    if len(body := without_checksum(data)) < _PREAMBLE.size:
        return None
    magic, version, *marks = _PREAMBLE.unpack_from(body)
    if (magic, version, *marks[:2]) != (_MAGIC, _VERSION, fingerprint, name):
        return None
    kind, cuts = marks[2], (run_bounds(marks[3:]) + _PREAMBLE.size).tolist()
    arrays = (np.frombuffer(body[a:b], dtype) for a, b, dtype in zip(cuts, cuts[1:], _DTYPES))
    return ShardColumn(KINDS[kind - 1] if kind else None, *arrays)
