"""One shard's frame index, and its stored form (see docs/robots.md).

A file is a header and a body, each followed by its checksum. The header is a preamble and the
arrays of an `IndexHeader`. The body is each column's entries, and then the heaps of all episodes.
"""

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

_MAGIC = b"TFBFRAME"
_VERSION = 1
# The magic, the version, the shard's fingerprint, the columns' digest, and the number of episodes.
_PREAMBLE = struct.Struct("<8sI16s16sQ")
_CHECKSUM = struct.Struct("<I")
_HEADER_INT = np.dtype("<i8")


class IndexHeader(NamedTuple):
    """What an index says about a shard's episodes before their columns.

    Attributes:
        offsets: where each record starts, and then where the last one ends.
        steps: each episode's number of steps, or `DAMAGED`.
        heap_bounds: where each episode's heap starts, and then where the last one ends.
    """

    offsets: Ints
    steps: Ints
    heap_bounds: Ints

    @property
    def lengths(self) -> Ints:
        """Each episode's number of steps, with 0 for a damaged one."""
        return np.maximum(self.steps, 0)


class FrameIndex(NamedTuple):
    """A shard's header, each column's entries by key, and the small values that cells point to."""

    header: IndexHeader
    entries: dict[str, Array]
    heap: Bytes


class FrameIndexFormat:
    """Writes and reads the indexes of a dataset that has these columns."""

    def __init__(self, columns: Sequence[IndexColumn]) -> None:
        self.columns = columns
        descriptions = [
            [column.key, column.kind, column.item.dtype, column.item.shape, column.item.encoding]
            for column in columns
        ]
        self.digest = hashlib.sha256(json.dumps(descriptions).encode()).digest()[:16]

    def serialize(self, fingerprint: bytes, index: FrameIndex) -> bytes:
        """Return the stored form of the index of the shard with this fingerprint."""
        num_episodes = len(index.header.steps)
        preamble = _PREAMBLE.pack(_MAGIC, _VERSION, fingerprint, self.digest, num_episodes)
        header = preamble + np.concatenate(index.header).astype(_HEADER_INT).tobytes()
        arrays = [index.entries[column.key] for column in self.columns]
        body = b"".join(array.tobytes() for array in (*arrays, index.heap))
        return b"".join((header, _checksum(header), body, _checksum(body)))

    def read_header(
        self, fingerprint: bytes, file: IO[bytes], file_size: int
    ) -> IndexHeader | None:
        """Read just the header of a stored index. Return None where `deserialize` would."""
        preamble = file.read(_PREAMBLE.size)
        header_size = self._header_size(fingerprint, preamble, file_size)
        if header_size is None:
            return None
        return self._parse_header(preamble + file.read(header_size - len(preamble)), file_size)

    def deserialize(self, fingerprint: bytes, data: bytes) -> FrameIndex | None:
        """Parse an index. Return None if it is damaged, or of another shard, version or columns."""
        header_size = self._header_size(fingerprint, data, len(data))
        if header_size is None:
            return None
        header = self._parse_header(data[:header_size], len(data))
        if header is None:
            return None
        all_bytes = np.frombuffer(data, np.uint8)
        body_end = len(data) - _CHECKSUM.size
        if _checksum(all_bytes[header_size:body_end]) != data[body_end:]:
            return None
        entries: dict[str, Array] = {}
        offset = header_size
        for column, count in zip(self.columns, self._entry_counts(header)):
            dtype = column.entry_dtype
            entries[column.key] = np.ndarray((count, *dtype.shape), dtype.base, data, offset)
            offset += entries[column.key].nbytes
        return FrameIndex(header, entries, all_bytes[offset:body_end])

    def _header_size(self, fingerprint: bytes, data: bytes, file_size: int) -> int | None:
        """Return the header's size with its checksum, or None if the preamble does not match."""
        if len(data) < _PREAMBLE.size:
            return None
        *identity, num_episodes = _PREAMBLE.unpack_from(data)
        if identity != [_MAGIC, _VERSION, fingerprint, self.digest]:
            return None
        num_ints = 3 * num_episodes + 2
        size: int = _PREAMBLE.size + _HEADER_INT.itemsize * num_ints + _CHECKSUM.size
        if size > file_size:
            return None
        return size

    def _parse_header(self, data: bytes, file_size: int) -> IndexHeader | None:
        """Parse a header. Return None if it is damaged, or implies another size of file."""
        if _checksum(data[: -_CHECKSUM.size]) != data[-_CHECKSUM.size :]:
            return None
        ints = np.frombuffer(data[_PREAMBLE.size : -_CHECKSUM.size], _HEADER_INT)
        num_bounds = len(ints) // 3 + 1  # One more than there are episodes.
        header = IndexHeader(
            offsets=ints[:num_bounds],
            steps=ints[num_bounds:-num_bounds],
            heap_bounds=ints[-num_bounds:],
        )
        entry_bytes = sum(
            count * column.entry_dtype.itemsize
            for count, column in zip(self._entry_counts(header), self.columns)
        )
        if len(data) + entry_bytes + header.heap_bounds[-1] + _CHECKSUM.size != file_size:
            return None
        return header

    def _entry_counts(self, header: IndexHeader) -> list[int]:
        """Return the number of entries in each column."""
        num_steps = int(header.lengths.sum())
        num_episodes = len(header.steps)
        return [num_steps if column.is_per_step else num_episodes for column in self.columns]


def _checksum(data: bytes | Bytes) -> bytes:
    return _CHECKSUM.pack(google_crc32c.value(data))
