"""Where each record of one file starts: finding out, and the stored form (see docs/files.md)."""

from __future__ import annotations

import struct

import numpy as np

from tfbridge.arrays import Ints, run_bounds
from tfbridge.records.format import salvage
from tfbridge.records.format.checksums import CHECKSUM_BYTES, with_checksum, without_checksum
from tfbridge.records.format.framing import OVERHEAD
from tfbridge.records.format.shard import Shard
from tfbridge.records.format.walking import checked_payload, frame_size, walk
from tfbridge.storage.location import CHUNK_BYTES

_MAGIC, _VERSION = b"TFBINDEX", 1
_PREAMBLE = struct.Struct("<8sI16sQ")

PREAMBLE_BYTES = _PREAMBLE.size


def scan(shard: Shard) -> Ints:
    """The offset of each record, and last the end, in uncompressed bytes."""
    # A request costs more than a chunk of payloads. From a disk, those are best passed over.
    with shard.open(CHUNK_BYTES if shard.path.is_remote or shard.compression else 8192) as file:
        if shard.compression:
            payloads = walk(shard.path, file, checked_payload, is_compressed=True)
            return run_bounds(np.fromiter(map(len, payloads), np.int64) + OVERHEAD)
        return run_bounds(np.fromiter(walk(shard.path, file, frame_size), np.int64))


def scan_damaged(shard: Shard) -> Ints:
    """Like `scan`, with each damaged stretch counted as one record."""
    return run_bounds(np.fromiter((end - start for start, end, _ in salvage.walk(shard)), np.int64))


def serialize(shard: Shard, offsets: Ints) -> bytes:
    """The stored form of a shard's offsets."""
    preamble = _PREAMBLE.pack(_MAGIC, _VERSION, shard.fingerprint, len(offsets) - 1)
    return with_checksum(preamble + offsets.astype("<i8").tobytes())


def count_in(shard: Shard, preamble: bytes, stored_bytes: int) -> int | None:
    """The record count, from an index's first bytes and its size. Offsets are not checked."""
    count, surplus = divmod(stored_bytes - _PREAMBLE.size - CHECKSUM_BYTES, 8)
    if count < 1 or surplus or len(preamble) < _PREAMBLE.size:
        return None
    is_own = _PREAMBLE.unpack_from(preamble) == (_MAGIC, _VERSION, shard.fingerprint, count - 1)
    return count - 1 if is_own else None


def deserialize(shard: Shard, data: bytes) -> Ints | None:
    """The offsets in a stored index, or None if it is damaged, or of another file or version."""
    if (count := count_in(shard, data, len(data))) is None or not without_checksum(data):
        return None
    return np.frombuffer(data, "<i8", count + 1, _PREAMBLE.size)
