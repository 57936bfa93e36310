"""The helpers with which kernels write protobuf's varints and length-delimited fields.

A varint has seven bits of the number in each byte, lowest first. All bytes but the last have their
top bit set.
"""

from __future__ import annotations

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from tfbridge.arrays import Bytes
from tfbridge.backends.numba.jit import helper
from tfbridge.example.wire import DELIMITED


@helper()
def varint_size(value: u64) -> int:
    """Return the number of bytes in a value's varint."""
    size = 1
    for bits in range(7, 64, 7):
        size += int((value >> u64(bits)) != 0)
    return size


@helper(boundscheck=True)
def _write_varint(out: Bytes, position: int, value: u64) -> int:
    """Write one varint, and return the position after it."""
    while value > 0x7F:
        out[position] = (value & u64(0x7F)) | u64(0x80)
        value >>= u64(7)
        position += 1
    out[position] = value
    return position + 1


@helper()
def write_varints(out: Bytes, position: int, values: NDArray[u64]) -> int:
    """Write `values` as varints, and return the position after them.

    It writes three bytes even for a shorter number, and is unchecked. So the caller must have
    counted the bytes, and left room after them.
    """
    for value in values:
        if value >> u64(21):  # It needs more than three bytes.
            position = _write_varint(out, position, value)
            continue
        # Without branches, as a token's length cannot be predicted.
        has_second = u64(value >= (1 << 7))
        has_third = u64(value >= (1 << 14))
        start = u64(position)
        out[start] = (value & u64(0x7F)) | (has_second << u64(7))
        out[start + u64(1)] = ((value >> u64(7)) & u64(0x7F)) | (has_third << u64(7))
        out[start + u64(2)] = value >> u64(14)
        position += 1 + np.int64(has_second + has_third)  # type: ignore[assignment]
    return position


@helper()
def field_size(content_size: int) -> int:
    """Return the size of a length-delimited field: its one-byte tag, its length and its content."""
    return 1 + varint_size(u64(content_size)) + content_size


@helper(boundscheck=True)
def open_field(out: Bytes, position: int, number: int, content_size: int) -> int:
    """Write the tag and the length of a field, and return where its content goes."""
    out[position] = (number << 3) | DELIMITED
    return _write_varint(out, position + 1, u64(content_size))
