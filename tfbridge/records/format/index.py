"""Where each record of one file starts: finding out, and the stored form (see docs/files.md)."""

from __future__ import annotations

import struct
import zlib
from array import array
from typing import BinaryIO

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.errors import CorruptRecordError, place
from tfbridge.records.format import framing, salvage
from tfbridge.records.format.framing import FOOTER, HEADER, OVERHEAD
from tfbridge.records.format.reading import payloads
from tfbridge.records.format.shard import Shard

_MAGIC, _VERSION = b"TFBINDEX", 1
_PREAMBLE = struct.Struct("<8sI16sQ")
_CHECKSUM = struct.Struct("<I")
_SMALL_RECORD, _SCAN_WINDOW = 8192, 1 << 18

PREAMBLE_BYTES = _PREAMBLE.size


def scan(shard: Shard) -> Ints:
    """Return the offset of each record, and last the end, in uncompressed bytes."""
    with shard.opened() as file:
        if shard.compression:
            offsets = array("q", [0])
            for payload in payloads(shard.path, file, shard.compression):
                offsets.append(offsets[-1] + len(payload) + OVERHEAD)
        else:
            offsets = _hop_over_payloads(shard, file.raw if not shard.is_remote else file)  # type: ignore[attr-defined]
    return np.frombuffer(offsets, np.int64)


def scan_damaged(shard: Shard) -> Ints:
    """Each damaged stretch counts as one record."""
    offsets = array("q", [0])
    offsets.extend(end for _, end, _ in salvage.walk(shard))
    return np.frombuffer(offsets, np.int64)


def _hop_over_payloads(shard: Shard, file: BinaryIO) -> array[int]:
    offsets = array("q", [0])
    window, window_start, offset, length = b"", 0, 0, _SMALL_RECORD
    while offset < shard.size:
        if offset + HEADER.size > window_start + len(window):
            # Small records are cheaper to read through than to seek over.
            window_start = file.seek(offset)
            window = file.read(_SCAN_WINDOW if length < _SMALL_RECORD else HEADER.size)
        header = window[offset - window_start : offset - window_start + HEADER.size]
        problem = framing.header_problem(header)
        if problem is None:
            length = HEADER.unpack(header)[0]
            if offset + length + OVERHEAD > shard.size:
                problem = framing.cut_short(length + FOOTER.size, shard.size - offset - HEADER.size)
        if problem:
            raise CorruptRecordError(f"{place(shard.path, len(offsets) - 1, offset)}: {problem}")
        offset += length + OVERHEAD
        offsets.append(offset)
    return offsets


def serialize(shard: Shard, offsets: Ints) -> bytes:
    preamble = _PREAMBLE.pack(_MAGIC, _VERSION, shard.fingerprint, len(offsets) - 1)
    body = preamble + offsets.astype("<i8").tobytes()
    return body + _CHECKSUM.pack(zlib.crc32(body))


def count_in(shard: Shard, preamble: bytes, stored_bytes: int) -> int | None:
    """The record count, from an index's first bytes and its size. Offsets are not checked."""
    count, surplus = divmod(stored_bytes - _PREAMBLE.size - _CHECKSUM.size, 8)
    if count < 1 or surplus or len(preamble) < _PREAMBLE.size:
        return None
    is_own = _PREAMBLE.unpack_from(preamble) == (_MAGIC, _VERSION, shard.fingerprint, count - 1)
    return count - 1 if is_own else None


def deserialize(shard: Shard, data: bytes) -> Ints | None:
    """Return None for an index that is damaged, of another file or of an unknown version."""
    if (count := count_in(shard, data, len(data))) is None:
        return None
    if _CHECKSUM.pack(zlib.crc32(memoryview(data)[: -_CHECKSUM.size])) != data[-_CHECKSUM.size :]:
        return None
    return np.frombuffer(data, "<i8", count + 1, _PREAMBLE.size)
