"""The fast way to find frames in a buffer, and to make them from rows of integers."""

from __future__ import annotations

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba import crc
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.python import framer as python_framer
from tfbridge.example import wire


@kernel("int64[::1](uint8[::1])", boundscheck=True)
def frame_ends(buffer: Bytes) -> Ints:
    ends = np.empty(len(buffer) // 16, np.int64)
    count = position = 0
    while position + 16 <= len(buffer):
        length = 0
        for i in range(8):
            length |= np.int64(buffer[position + i]) << 8 * i  # type: ignore[assignment]
        if not 0 <= length <= len(buffer) - position - 16:
            break
        position += length + 16
        ends[count] = position
        count += 1
    return ends[:count].copy()


def integer_frames(key: str, rows: Ints, lengths: Ints) -> Bytes:
    if crc.seal is None:
        return python_framer.integer_frames(key, rows, lengths)
    key_field = np.frombuffer(wire.delimited(1, key.encode()), np.uint8).copy()
    buffer, starts, ends = _unsealed_frames(key_field, rows, lengths)
    crc.seal(buffer, starts, ends)
    return buffer


@helper()
def _varint_size(value: u64) -> int:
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
def _put_values(out: Bytes, position: int, values: NDArray[u64]) -> int:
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
def _field_size(content: int) -> int:
    return 1 + _varint_size(u64(content)) + content


@helper(boundscheck=True)
def _open_field(out: Bytes, position: int, number: int, content: int) -> int:
    out[position] = number << 3 | 2
    return _put_varint(out, position + 1, u64(content))


@kernel("(uint8[::1], int64[:, ::1], int64[::1])")
def _unsealed_frames(key_field: Bytes, rows: Ints, lengths: Ints) -> tuple[Bytes, Ints, Ints]:
    if len(lengths) != len(rows) or lengths.min() < 1 or lengths.max() > rows.shape[1]:
        raise IndexError("the lengths do not fit the rows")
    values = rows.view(u64)
    packed, starts, ends = np.empty((3, len(rows)), np.int64)
    end = -4
    for row in range(len(rows)):
        size = 0
        for x in range(lengths[row]):
            size += _varint_size(values[row, x])
        packed[row] = size
        entry = len(key_field) + _field_size(_field_size(_field_size(size)))
        starts[row] = end + 16
        ends[row] = end = starts[row] + _field_size(_field_size(entry))

    out = np.empty(end + 4, np.uint8)
    for row in range(len(rows)):
        int64_list = _field_size(packed[row])
        feature = _field_size(int64_list)
        entry = len(key_field) + _field_size(feature)
        position = _open_field(out, starts[row], 1, _field_size(entry))
        position = _open_field(out, position, 1, entry)
        for byte in key_field:
            out[position] = byte
            position += 1
        position = _open_field(out, position, 2, feature)
        position = _open_field(out, position, 3, int64_list)
        position = _open_field(out, position, 1, packed[row])
        _put_values(out, position, values[row, : lengths[row]])
    return out, starts, ends
