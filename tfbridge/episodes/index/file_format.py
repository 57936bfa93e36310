"""One shard's frame index, and its stored form (see docs/robots.md)."""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Sequence
from typing import IO, NamedTuple

import google_crc32c
import numpy as np

from tfbridge.arrays import Array, Bytes, Ints
from tfbridge.episodes.index.schema import IndexColumn

DAMAGED = -1  # In place of an episode's number of steps.

_MAGIC, _VERSION = b"TFBFRAME", 1
_PREAMBLE = struct.Struct("<8sI16s16sQ")
_CHECKSUM = struct.Struct("<I")


class Head(NamedTuple):
    """What is known of a shard's episodes without their columns."""

    offsets: Ints  # Of each record, and last the end.
    steps: Ints
    heap_bounds: Ints

    @property
    def lengths(self) -> Ints:
        return np.maximum(self.steps, 0)


class FrameIndex(NamedTuple):
    """The `head`, each column's entries by key, and the small values that cells point to."""

    head: Head
    entries: dict[str, Array]
    heap: Bytes


class FrameIndexFormat:
    """The stored form of the indexes of a dataset that has these columns."""

    def __init__(self, columns: Sequence[IndexColumn]) -> None:
        self.columns = columns
        facts = [[c.key, c.kind, c.item.dtype, c.item.shape, c.item.encoding] for c in columns]
        self.digest = hashlib.sha256(json.dumps(facts).encode()).digest()[:16]

    def serialize(self, fingerprint: bytes, index: FrameIndex) -> bytes:
        count, table = len(index.head.steps), np.concatenate(index.head).astype("<i8")
        head = _PREAMBLE.pack(_MAGIC, _VERSION, fingerprint, self.digest, count) + table.tobytes()
        parts = [*(index.entries[column.key] for column in self.columns), index.heap]
        body = b"".join(part.tobytes() for part in parts)
        return b"".join((head, _checksum(head), body, _checksum(body)))

    def read_head(self, fingerprint: bytes, file: IO[bytes], size: int) -> Head | None:
        """The head of a stored index of `size` bytes, or None as from `deserialize`."""
        preamble = file.read(_PREAMBLE.size)
        needed = self._head_bytes(fingerprint, preamble, size)
        return self._head(preamble + file.read(needed - len(preamble)), size) if needed else None

    def deserialize(self, fingerprint: bytes, data: bytes) -> FrameIndex | None:
        """A stored index, or None if it is damaged, or of another file, version or columns."""
        at = self._head_bytes(fingerprint, data, len(data))
        head = self._head(data[:at], len(data)) if at else None
        whole = np.frombuffer(data, np.uint8)
        if head is None or _checksum(whole[at : -_CHECKSUM.size]) != data[-_CHECKSUM.size :]:
            return None
        entries = {}
        for column, count in zip(self.columns, self._counts(head)):
            shape, dtype = (count, *column.held.shape), column.held.base
            entries[column.key] = own = np.ndarray(shape, dtype, data, at)
            at += own.nbytes
        return FrameIndex(head, entries, whole[at : -_CHECKSUM.size])

    def _head_bytes(self, fingerprint: bytes, data: bytes, size: int) -> int:
        if len(data) < _PREAMBLE.size:
            return 0
        *marks, count = _PREAMBLE.unpack_from(data)
        needed: int = _PREAMBLE.size + 8 * (3 * count + 2) + _CHECKSUM.size
        is_own = marks == [_MAGIC, _VERSION, fingerprint, self.digest]
        return needed if is_own and needed <= size else 0

    def _head(self, data: bytes, size: int) -> Head | None:
        if _checksum(data[: -_CHECKSUM.size]) != data[-_CHECKSUM.size :]:
            return None
        table = np.frombuffer(data[_PREAMBLE.size : -_CHECKSUM.size], "<i8")
        count = len(table) // 3
        head = Head(table[: count + 1], table[count + 1 : -count - 1], table[-count - 1 :])
        body = sum(n * own.held.itemsize for n, own in zip(self._counts(head), self.columns))
        return head if len(data) + body + head.heap_bounds[-1] + _CHECKSUM.size == size else None

    def _counts(self, head: Head) -> list[int]:
        steps = int(head.lengths.sum())
        return [steps if column.is_of_steps else len(head.steps) for column in self.columns]


def _checksum(data: bytes | Bytes) -> bytes:
    return _CHECKSUM.pack(google_crc32c.value(data))
