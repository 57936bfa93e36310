"""The CRC-32 at the end of the files that tfbridge caches, such as indexes and columns."""

from __future__ import annotations

import zlib

CHECKSUM_BYTES = 4


def with_checksum(body: bytes) -> bytes:
    """Return `body` followed by its checksum."""
    return body + _checksum(body)


def without_checksum(data: bytes) -> memoryview:
    """Return the body that `with_checksum` was given, or an empty one if the data is damaged."""
    body = memoryview(data)[:-CHECKSUM_BYTES]
    if data[len(body) :] != _checksum(body):
        return body[:0]
    return body


def _checksum(body: bytes | memoryview) -> bytes:
    return zlib.crc32(body).to_bytes(CHECKSUM_BYTES, "little")
