"""A shard's index, which is the offset of each record: scanning for it, and its file format.

The format is described in docs/files.md.
"""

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

_MAGIC = b"TFBINDEX"
_VERSION = 1
# The magic, the version, the shard's fingerprint and its number of records.
_PREAMBLE = struct.Struct("<8sI16sQ")
_OFFSET_BYTES = 8
_LOCAL_CHUNK_BYTES = 8192

PREAMBLE_BYTES = _PREAMBLE.size


def scan(shard: Shard) -> Ints:
    """Return the offset of each record, and then the end, in uncompressed bytes."""
    # A request costs more than a chunk of payloads. From a disk, those are best passed over.
    can_skip_payloads = not (shard.path.is_remote or shard.compression)
    chunk_bytes = _LOCAL_CHUNK_BYTES if can_skip_payloads else CHUNK_BYTES
    with shard.open(chunk_bytes) as file:
        if shard.compression:
            payloads = walk(shard.path, file, checked_payload, is_compressed=True)
            return run_bounds(np.fromiter(map(len, payloads), np.int64) + OVERHEAD)
        return run_bounds(np.fromiter(walk(shard.path, file, frame_size), np.int64))


def scan_damaged(shard: Shard) -> Ints:
    """Return the offsets as `scan` does, with each damaged region counted as one record."""
    sizes = (end - start for start, end, _ in salvage.walk(shard))
    return run_bounds(np.fromiter(sizes, np.int64))


def serialize(shard: Shard, offsets: Ints) -> bytes:
    """Return the index file of a shard's offsets."""
    preamble = _PREAMBLE.pack(_MAGIC, _VERSION, shard.fingerprint, len(offsets) - 1)
    return with_checksum(preamble + offsets.astype("<i8").tobytes())


def read_record_count(shard: Shard, preamble: bytes, stored_bytes: int) -> int | None:
    """Return the number of records, from an index file's first bytes and its size.

    Return None if those disagree, or are of another shard or version. The offsets are not checked.
    """
    num_offsets, surplus = divmod(stored_bytes - _PREAMBLE.size - CHECKSUM_BYTES, _OFFSET_BYTES)
    if num_offsets < 1 or surplus or len(preamble) < _PREAMBLE.size:
        return None
    num_records = num_offsets - 1
    if _PREAMBLE.unpack_from(preamble) != (_MAGIC, _VERSION, shard.fingerprint, num_records):
        return None
    return num_records


def deserialize(shard: Shard, data: bytes) -> Ints | None:
    """Read an index file. Return None if it is damaged, or of another shard or version."""
    num_records = read_record_count(shard, data, len(data))
    if num_records is None or not without_checksum(data):
        return None
    return np.frombuffer(data, "<i8", count=num_records + 1, offset=_PREAMBLE.size)
