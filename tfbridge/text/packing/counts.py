"""The token counts of a shard's records, and their file format (see docs/packing.md)."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from tfbridge.arrays import Array, Ints, aligned_size, run_bounds
from tfbridge.records.format.checksums import CHECKSUM_BYTES, with_checksum, without_checksum

# In place of a record's count.
DAMAGED = -1
MISSING = -2  # The record lacks the key.

BLOCK_BYTES = 4096  # A long value has a checksum for each block, so that a part can be checked.
RECORD_SHIFT = 32  # Of the record in `segment_ends`.

_MAGIC = b"TFBTOKEN"
_VERSION = 1
# The magic, the version, the shard's fingerprint, the name, the summary and the arrays' lengths.
_PREAMBLE = struct.Struct("<8sI16s16sQ16sQ7Q")
PREAMBLE_BYTES = _PREAMBLE.size + CHECKSUM_BYTES
_DTYPES = ("<i4", "<i8", "<u4", "<i8", "<u4", "<u4", "<u4")  # Of the fields of `TokenCounts`.
_NONE = np.empty(0, np.int64)


class TokenCounts(NamedTuple):
    """How many tokens consecutive records have, and how to decode a part of the longer ones.

    A record's *value* is the stored bytes of its text, or of its ids.

    Attributes:
        counts: each record's tokens.
        segment_ends: for each segment, its record shifted by `RECORD_SHIFT`, plus the record's
            tokens up to the segment's end. They ascend. A record of one segment has none.
        segment_bytes: for each segment, the value's bytes up to its end.
        long_records: those of which a row reads only its own segments. They ascend.
        value_starts, value_sizes: where the value is in the payload of each long record.
        checksums: the CRC-32 of each block of each of those values.
    """

    counts: Array
    segment_ends: Array = _NONE
    segment_bytes: Array = _NONE
    long_records: Array = _NONE
    value_starts: Array = _NONE
    value_sizes: Array = _NONE
    checksums: Array = _NONE

    @classmethod
    def joined(cls, parts: Sequence[TokenCounts]) -> TokenCounts:
        """Return the records of `parts` end to end."""
        first_records = run_bounds([len(part.counts) for part in parts])
        renumbered = [
            part._replace(
                segment_ends=part.segment_ends + (first << RECORD_SHIFT),
                long_records=part.long_records + first,
            )
            for part, first in zip(parts, first_records)
        ]
        columns = zip(cls(_NONE), *renumbered)  # The first allows for no parts at all.
        arrays = [
            np.concatenate(column, dtype=dtype, casting="unsafe")
            for column, dtype in zip(columns, _DTYPES)
        ]
        return cls(*arrays)


class Summary(NamedTuple):
    """What the start of a file says about its counts."""

    num_records: int
    digest: bytes  # Of `counts` alone. Saved states depend on it.
    checksum: int  # Of all the arrays.


def count_blocks(value_sizes: Array) -> Ints:
    """Return the number of checksums that values of these sizes have."""
    return -(-value_sizes.astype(np.int64) // BLOCK_BYTES)


def block_checksums(value: memoryview) -> list[int]:
    """Return the checksum of each block of a value, or of a part that starts with a block."""
    starts = range(0, len(value), BLOCK_BYTES)
    return [zlib_ng.crc32(value[start : start + BLOCK_BYTES]) for start in starts]


def summarize(counts: TokenCounts) -> Summary:
    """Return the summary of a shard's counts."""
    return _summarize_stored(len(counts.counts), _stored_arrays(counts))


def serialize(fingerprint: bytes, name: bytes, counts: TokenCounts) -> bytes:
    """Return the file of counts that have a 16-byte `name`, in the shard of `fingerprint`."""
    parts = _stored_arrays(counts)
    summary = _summarize_stored(len(counts.counts), parts)
    preamble = _PREAMBLE.pack(_MAGIC, _VERSION, fingerprint, name, *summary, *map(len, counts))
    return b"".join([with_checksum(preamble), *parts])


def read_summary(fingerprint: bytes, name: bytes, data: bytes) -> Summary | None:
    """Read the start of a file. Return None if it is damaged, or has other counts than these."""
    preamble = without_checksum(data[:PREAMBLE_BYTES])
    if len(preamble) != _PREAMBLE.size:
        return None
    fields = _PREAMBLE.unpack(preamble)
    if fields[:4] != (_MAGIC, _VERSION, fingerprint, name):
        return None
    return Summary(*fields[4:7])


def deserialize(fingerprint: bytes, name: bytes, data: bytes) -> TokenCounts | None:
    """Read a whole file. Return None as `read_summary` does."""
    summary = read_summary(fingerprint, name, data)
    body = memoryview(data)[PREAMBLE_BYTES:]
    if summary is None or summary.checksum != zlib_ng.crc32(body):
        return None
    arrays = []
    offset = 0
    for length, dtype in zip(_PREAMBLE.unpack_from(data)[-len(_DTYPES) :], _DTYPES):
        arrays.append(np.frombuffer(body, dtype, length, offset))
        offset += aligned_size(arrays[-1].nbytes)
    return TokenCounts(*arrays)


def _summarize_stored(num_records: int, parts: list[bytes]) -> Summary:
    checksum = 0
    for part in parts:
        checksum = zlib_ng.crc32(part, checksum)
    return Summary(num_records, hashlib.sha256(parts[0]).digest()[:16], checksum)


def _stored_arrays(counts: TokenCounts) -> list[bytes]:
    parts = [array.astype(dtype).tobytes() for array, dtype in zip(counts, _DTYPES)]
    return [part.ljust(aligned_size(len(part)), b"\0") for part in parts]
