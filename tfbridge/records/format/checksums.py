"""The CRC-32 with which an index, a column, a bundle or a roster ends."""

from __future__ import annotations

import zlib

CHECKSUM_BYTES = 4


def with_checksum(body: bytes) -> bytes:
    """`body`, and then its checksum."""
    return body + _checksum(body)


def without_checksum(data: bytes) -> memoryview:
    """The body of what was `with_checksum`, which is empty if that has been damaged."""
    body = memoryview(data)[:-CHECKSUM_BYTES]
    return body if data[len(body) :] == _checksum(body) else body[:0]


def _checksum(body: bytes | memoryview) -> bytes:
    return zlib.crc32(body).to_bytes(CHECKSUM_BYTES, "little")
