"""The *frame* around each record of a TFRecord file.

Its header is the payload's length and a CRC of that length. Then comes the payload, and then the
footer, which is a CRC of the payload.
"""

from __future__ import annotations

import functools
import struct
from typing import TypeVar

import google_crc32c

from tfbridge.arrays import Bytes, Ints
from tfbridge.errors import RESTORE

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")
OVERHEAD = HEADER.size + FOOTER.size
CRC_MASK_DELTA = 0xA282EAD8
_LENGTH = struct.Struct("<Q")

Crc = TypeVar("Crc", int, Ints)


def masked_crc(data: bytes | Bytes) -> int:
    """Return the CRC-32C of some bytes, masked as TFRecord stores it.

    It takes bytes or a NumPy array: older releases of google-crc32c accept no other buffer.
    """
    return int(mask_crc(google_crc32c.value(data)))


def mask_crc(crc: Crc) -> Crc:
    """Apply TFRecord's mask, a rotation and an addition, to one CRC or to an array of them."""
    return ((crc >> 15 | crc << 17) + CRC_MASK_DELTA) & 0xFFFFFFFF


def header_for(length: int) -> bytes:
    return HEADER.pack(length, masked_crc(_LENGTH.pack(length)))


def footer_for(payload: bytes) -> bytes:
    return FOOTER.pack(masked_crc(payload))


def is_only_frame(head: bytes, file_size: int) -> bool:
    """Return whether a file is a single frame. Its `head` must start with a valid header."""
    length, _ = HEADER.unpack_from(head)
    return bool(length + OVERHEAD == file_size)


def starts_with_header(data: bytes) -> bool:
    """Return whether the bytes start with a header whose CRC is right."""
    return len(data) >= HEADER.size and header_problem(data[: HEADER.size]) is None


@functools.lru_cache(4096)  # Small records have few lengths.
def header_problem(header: bytes) -> str | None:
    """Describe what is wrong with a frame's header, or return None if it is valid."""
    if len(header) < HEADER.size:
        return truncation_problem(HEADER.size, len(header), "header")
    _, stored_crc = HEADER.unpack(header)
    return _crc_problem("length", header[: _LENGTH.size], stored_crc)


def payload_problem(payload: bytes | Bytes, footer: bytes | Bytes) -> str | None:
    """Describe what is wrong with a payload, or return None if it agrees with its footer."""
    (stored_crc,) = FOOTER.unpack(footer)  # type: ignore[arg-type]  # An array is a buffer too.
    return _crc_problem("payload", payload, stored_crc)


def truncation_problem(expected: int, found: int, part: str = "payload and CRC") -> str:
    """Describe a file that ends inside this `part` of a frame."""
    return (
        f"the file is truncated: expected {expected} bytes of {part}, found {found}. "
        f"Its download or its writer may not have finished. {RESTORE}"
    )


def _crc_problem(part: str, data: bytes | Bytes, stored: int) -> str | None:
    found = masked_crc(data)
    if found == stored:
        return None
    return f"the {part} is damaged: expected CRC {stored:#010x}, found {found:#010x}. {RESTORE}"
