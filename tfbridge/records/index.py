"""Where each record of one file starts: finding out, and the stored form (see docs/files.md)."""

from __future__ import annotations

import hashlib
import io
import os
import stat
import struct
import zlib
from array import array
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from tfbridge.errors import ArgumentError, CorruptRecordError, place
from tfbridge.records import framing
from tfbridge.records.compression import Inflater
from tfbridge.records.framing import FOOTER, HEADER, OVERHEAD
from tfbridge.records.sniffing import SNIFF_SIZE, detect_compression
from tfbridge.records.stream import read_file

_MAGIC, _VERSION = b"TFBINDEX", 1
_PREAMBLE = struct.Struct("<8sI16sQ")
_CHECKSUM = struct.Struct("<I")
_END_SIZE = 4096
_SMALL_RECORD, _SCAN_WINDOW = 8192, 1 << 18


@dataclass(frozen=True)
class Shard:
    """A file as it was when first seen."""

    path: str
    size: int
    modified_ns: int
    compression: str | None
    fingerprint: bytes
    opening_digest: bytes  # Of the first uncompressed bytes, which copies have in common.

    @classmethod
    def at(cls, path: str) -> Shard:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise ArgumentError(
                f"{path} is not a regular file, so it cannot be indexed; use read_records()"
            )
        with open(path, "rb", buffering=0) as file:
            head = file.read(_END_SIZE)
            tail = os.pread(file.fileno(), _END_SIZE, max(status.st_size - _END_SIZE, 0))
            compression = detect_compression(path, head[:SNIFF_SIZE])
            opening = _inflated_head(file, compression) if compression else head
        # The path is left out, so that hosts that mount the data elsewhere share an index.
        identity = struct.pack("<Qq", status.st_size, status.st_mtime_ns) + head + tail
        fingerprint = hashlib.sha256(identity).digest()[:16]
        digest = hashlib.sha256(opening).digest()
        return cls(path, status.st_size, status.st_mtime_ns, compression, fingerprint, digest)

    def check_unchanged(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise CorruptRecordError(
                f"{self.path} has changed since the dataset was created (it had {self.size} "
                f"bytes, and has {status.st_size}). Create the dataset again once nothing "
                "writes to the file."
            )


def _inflated_head(file: BinaryIO, compression: str) -> bytes:
    file.seek(0)
    try:
        return io.BufferedReader(Inflater(file, compression), _END_SIZE).read(_END_SIZE)
    except zlib.error:
        return b""  # Scanning reports it, with its place.


def scan(shard: Shard) -> NDArray[np.int64]:
    """Return the offset of each record, and last the end, in uncompressed bytes."""
    with open(shard.path, "rb", buffering=0) as file:
        if shard.compression:
            offsets = array("q", [0])
            for payload in read_file(shard.path):
                offsets.append(offsets[-1] + len(payload) + OVERHEAD)
        else:
            offsets = _hop_over_payloads(shard, file.fileno())
        shard.check_unchanged(file.fileno())
    return np.frombuffer(offsets, np.int64)


def _hop_over_payloads(shard: Shard, descriptor: int) -> array[int]:
    offsets = array("q", [0])
    window, window_start, offset, length = b"", 0, 0, _SMALL_RECORD
    while offset < shard.size:
        if offset + HEADER.size > window_start + len(window):
            # Small records are cheaper to read through than to seek over.
            wanted = _SCAN_WINDOW if length < _SMALL_RECORD else HEADER.size
            window, window_start = os.pread(descriptor, wanted, offset), offset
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


def serialize(shard: Shard, offsets: NDArray[np.int64]) -> bytes:
    preamble = _PREAMBLE.pack(_MAGIC, _VERSION, shard.fingerprint, len(offsets) - 1)
    body = preamble + offsets.astype("<i8").tobytes()
    return body + _CHECKSUM.pack(zlib.crc32(body))


def deserialize(shard: Shard, data: bytes) -> NDArray[np.int64] | None:
    """Return None for an index that is damaged, of another file or of an unknown version."""
    count, surplus = divmod(len(data) - _PREAMBLE.size - _CHECKSUM.size, 8)
    if count < 1 or surplus:
        return None
    if _PREAMBLE.unpack_from(data) != (_MAGIC, _VERSION, shard.fingerprint, count - 1):
        return None
    if _CHECKSUM.pack(zlib.crc32(memoryview(data)[: -_CHECKSUM.size])) != data[-_CHECKSUM.size :]:
        return None
    return np.frombuffer(data, "<i8", count, _PREAMBLE.size)
