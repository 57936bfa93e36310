"""One key's values in every record of a shard, and their file format (see docs/sampling.md)."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Array, Bytes, object_array, split_runs
from tfbridge.features.fields import Field
from tfbridge.records.format.checksums import with_checksum, without_checksum

DAMAGED = -1  # In place of a record's count.
# What a key is stored as: a dtype, and whether that is of a feature list.
Kind = tuple[str, bool]
DTYPES = ("int64", "float32", "bytes")
# A file holds a kind as its index here.
_STORED_KINDS: list[Kind | None] = [
    None,
    *((dtype, False) for dtype in DTYPES),
    *((dtype, True) for dtype in DTYPES),
]

_MAGIC = b"TFBCOLMN"
_VERSION = 1
# The magic, the version, the shard's fingerprint, and the column's name, kind and array sizes.
_PREAMBLE = struct.Struct("<8sI16s16sI5Q")
_ARRAY_DTYPES = ("<i4", "<i4", "<i4", "<i4", "u1")  # Of `ShardColumn.arrays`.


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

    @property
    def arrays(self) -> tuple[Array, ...]:
        """All its arrays, in the order in which they are stored."""
        return self.counts, self.num_bytes, self.step_lengths, self.sizes, self.data

    @classmethod
    def joined(cls, parts: Sequence[ShardColumn]) -> ShardColumn:
        """Return the records of `parts` end to end. Those that have a kind must agree on it."""
        kind = next((part.kind for part in parts if part.kind), None)
        arrays = []
        for index, dtype in enumerate(_ARRAY_DTYPES):
            pieces = [part.arrays[index] for part in parts]
            # The empty array allows for no parts at all.
            arrays.append(np.concatenate([np.empty(0, dtype), *pieces], dtype=dtype))
        return cls(kind, *arrays)

    def field(self, kind: Kind) -> Field:
        """Return its values as a field, in which a damaged record has none."""
        dtype, is_list = kind
        levels = [np.maximum(self.counts, 0)]
        if is_list:
            levels.append(self.step_lengths)
        if dtype == "bytes":
            values = object_array(split_runs(self.data.tobytes(), self.sizes))
        else:
            values = np.frombuffer(self.data, np.dtype(dtype).newbyteorder("<"))
        return Field(values, tuple(lengths.astype(np.int64) for lengths in levels))


def serialize(fingerprint: bytes, name: bytes, column: ShardColumn) -> bytes:
    """Return the file of a column, which has a 16-byte `name`, in the shard of `fingerprint`."""
    kind_code = _STORED_KINDS.index(column.kind)
    parts = [array.astype(dtype).tobytes() for array, dtype in zip(column.arrays, _ARRAY_DTYPES)]
    preamble = _PREAMBLE.pack(_MAGIC, _VERSION, fingerprint, name, kind_code, *map(len, parts))
    return with_checksum(b"".join([preamble, *parts]))


def deserialize(fingerprint: bytes, name: bytes, data: bytes) -> ShardColumn | None:
    """Read a column's file. Return None if it is damaged, or of another shard, key or version."""
    body = without_checksum(data)
    if len(body) < _PREAMBLE.size:
        return None
    magic, version, stored_fingerprint, stored_name, kind_code, *sizes = _PREAMBLE.unpack_from(body)
    if (magic, version, stored_fingerprint, stored_name) != (_MAGIC, _VERSION, fingerprint, name):
        return None
    kind = _STORED_KINDS[kind_code]
    parts = split_runs(body[_PREAMBLE.size :], np.array(sizes))
    arrays = [np.frombuffer(part, dtype) for part, dtype in zip(parts, _ARRAY_DTYPES)]
    return ShardColumn(kind, *arrays)
