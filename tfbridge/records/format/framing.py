"""The frame around each record: length, CRC of the length, payload, CRC of the payload."""

from __future__ import annotations

import functools
import struct
from typing import Any

import google_crc32c

from tfbridge.errors import RESTORE

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")
OVERHEAD = HEADER.size + FOOTER.size
CRC_MASK_DELTA = 0xA282EAD8


def masked_crc(data: Any) -> int:
    """The CRC-32C of some bytes, masked as TFRecord stores it.

    It takes bytes or a NumPy array: older releases of google-crc32c accept no other buffer.
    """
    return int(masked(google_crc32c.value(data)))


def masked(crc: Any) -> Any:
    """TFRecord's masking of one CRC, or of an int64 array of them."""
    return ((crc >> 15 | crc << 17) + CRC_MASK_DELTA) & 0xFFFFFFFF


def header_for(length: int) -> bytes:
    return HEADER.pack(length, masked_crc(struct.pack("<Q", length)))


def footer_for(payload: bytes) -> bytes:
    return FOOTER.pack(masked_crc(payload))


def is_only_frame(head: bytes, file_size: int) -> bool:
    """Whether the frame whose sound header starts `head` is all of a file."""
    return bool(HEADER.unpack_from(head)[0] + OVERHEAD == file_size)


def starts_with_header(data: bytes) -> bool:
    return len(data) >= HEADER.size and header_problem(data[: HEADER.size]) is None


@functools.lru_cache(4096)  # Small records have few lengths.
def header_problem(header: bytes) -> str | None:
    """What is wrong with a frame's header, in words, or None."""
    if len(header) < HEADER.size:
        return cut_short(HEADER.size, len(header), "header")
    return _crc_problem("length", header[:8], HEADER.unpack(header)[1])


def payload_problem(payload: Any, footer: Any) -> str | None:
    """What is wrong with a payload, given its footer, or None."""
    return _crc_problem("payload", payload, FOOTER.unpack(footer)[0])


def cut_short(expected: int, found: int, part: str = "payload and CRC") -> str:
    """The words for a file that ends inside a frame."""
    return (
        f"the file is truncated: expected {expected} bytes of {part}, found {found}. "
        f"Its download or its writer may not have finished. {RESTORE}"
    )


def _crc_problem(part: str, data: Any, stored: int) -> str | None:
    found = masked_crc(data)
    if found == stored:
        return None
    return f"the {part} is damaged: expected CRC {stored:#010x}, found {found:#010x}. {RESTORE}"
