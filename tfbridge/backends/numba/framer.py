"""The fast way to find frames in a buffer, and to make them from rows of integers."""

from __future__ import annotations

import numpy as np
from numpy import uint64 as u64

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba import crc
from tfbridge.backends.numba.jit import kernel
from tfbridge.backends.numba.protobuf.writing import field_size, open_field, put_values, varint_size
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


@kernel("(uint8[::1], int64[:, ::1], int64[::1])", uses=["protobuf/writing"])
def _unsealed_frames(key_field: Bytes, rows: Ints, lengths: Ints) -> tuple[Bytes, Ints, Ints]:
    if len(lengths) != len(rows) or lengths.min() < 1 or lengths.max() > rows.shape[1]:
        raise IndexError("the lengths do not fit the rows")
    values = rows.view(u64)
    packed, starts, ends = np.empty((3, len(rows)), np.int64)
    end = -4
    for row in range(len(rows)):
        size = 0
        for x in range(lengths[row]):
            size += varint_size(values[row, x])
        packed[row] = size
        entry = len(key_field) + field_size(field_size(field_size(size)))
        starts[row] = end + 16
        ends[row] = end = starts[row] + field_size(field_size(entry))

    out = np.empty(end + 4, np.uint8)
    for row in range(len(rows)):
        int64_list = field_size(packed[row])
        feature = field_size(int64_list)
        entry = len(key_field) + field_size(feature)
        position = open_field(out, starts[row], 1, field_size(entry))
        position = open_field(out, position, 1, entry)
        for byte in key_field:
            out[position] = byte
            position += 1
        position = open_field(out, position, 2, feature)
        position = open_field(out, position, 3, int64_list)
        position = open_field(out, position, 1, packed[row])
        put_values(out, position, values[row, : lengths[row]])
    return out, starts, ends
