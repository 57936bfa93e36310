"""The helpers with which kernels write protobuf's varints and fields."""

from __future__ import annotations

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from tfbridge.arrays import Bytes
from tfbridge.backends.numba.jit import helper


@helper()
def varint_size(value: u64) -> int:
    size = 1
    for bits in range(7, 64, 7):
        size += int(value >> u64(bits) != 0)
    return size


@helper(boundscheck=True)
def _put_varint(out: Bytes, position: int, value: u64) -> int:
    while value > 0x7F:
        out[position] = value & u64(0x7F) | u64(0x80)
        value >>= u64(7)
        position += 1
    out[position] = value
    return position + 1


@helper()
def put_values(out: Bytes, position: int, values: NDArray[u64]) -> int:
    """Write `values` as varints, and return the position after them.

    It is unchecked: the caller has counted the bytes, and left room for the three written ahead.
    """
    for value in values:
        if value >> u64(21):
            position = _put_varint(out, position, value)
            continue
        # Without branches, as a token's length cannot be predicted.
        second, third = u64(value >= 1 << 7), u64(value >= 1 << 14)
        at = u64(position)
        out[at] = value & u64(0x7F) | second << u64(7)
        out[at + u64(1)] = value >> u64(7) & u64(0x7F) | third << u64(7)
        out[at + u64(2)] = value >> u64(14)
        position += 1 + np.int64(second + third)  # type: ignore[assignment]
    return position


@helper()
def field_size(content: int) -> int:
    return 1 + varint_size(u64(content)) + content


@helper(boundscheck=True)
def open_field(out: Bytes, position: int, number: int, content: int) -> int:
    out[position] = number << 3 | 2
    return _put_varint(out, position + 1, u64(content))
