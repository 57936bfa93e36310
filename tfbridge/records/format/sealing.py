"""The CRC-32 with which an index, a column, a bundle or a roster ends."""

from __future__ import annotations

import zlib

SEAL_BYTES = 4


def sealed(body: bytes) -> bytes:
    """`body`, and then its checksum."""
    return body + _checksum(body)


def unsealed(data: bytes) -> memoryview:
    """The body of what was `sealed`, which is empty if that has been damaged."""
    body = memoryview(data)[:-SEAL_BYTES]
    return body if data[len(body) :] == _checksum(body) else body[:0]


def _checksum(body: bytes | memoryview) -> bytes:
    return zlib.crc32(body).to_bytes(SEAL_BYTES, "little")
