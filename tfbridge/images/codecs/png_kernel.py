"""Decoding a batch of same-size PNGs in one call: for small images, Python is the main cost.

The system's zlib inflates. What is not a plain 8-bit PNG of that size is left to Pillow.
"""

from __future__ import annotations

import struct
import zlib

import numpy as np

from tfbridge.arrays import Bytes, Ints, Mask
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.primitives.calls import address_of, uncompress

_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}
_IDAT, _IEND, _TRNS = (int.from_bytes(name, "big") for name in (b"IDAT", b"IEND", b"tRNS"))
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)


# In the zlib that Python itself uses, unless that hides its symbols.
_UNCOMPRESS = address_of("uncompress", getattr(zlib, "__file__", None), "libz.so.1")


def decode_alike(data: memoryview, spans: Ints, out: Bytes) -> Mask:
    """Decode the PNG in each span into `out`, [n, height, width, channels].

    Returns a mask of the rows that it filled.
    """
    count, height, width, channels = out.shape
    if not (_UNCOMPRESS and out.size):
        return np.zeros(count, bool)
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0)
    opening = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header))
    frames, expected = np.frombuffer(data, np.uint8), np.frombuffer(bytearray(opening), np.uint8)
    rows = out.reshape(count, height, -1)
    return _decode(frames, np.ascontiguousarray(spans), expected, channels, _UNCOMPRESS, rows)


@helper(boundscheck=True)
def _word(data: Bytes, at: int) -> int:
    word = 0
    for i in range(4):
        word = word << 8 | np.int64(data[at + i])  # type: ignore[assignment]
    return word


@helper(boundscheck=True)
def _join_stream(png: Bytes, opening: Bytes, stream: Bytes) -> int:
    """Join a PNG's IDAT chunks into `stream`. Returns the stream's size, or 0 to decline."""
    position, size = len(opening), 0
    if len(png) < position:
        return 0
    for i in range(position):
        if png[i] != opening[i]:
            return 0
    while position + 8 <= len(png):
        length, kind = _word(png, position), _word(png, position + 4)
        if kind == _IEND:
            return size
        if kind == _TRNS or position + 8 + length > len(png):
            return 0
        if kind == _IDAT:
            for byte in png[position + 8 : position + 8 + length]:
                stream[size] = byte
                size += 1
        position += length + 12
    return 0


@helper()
def _unfilter(kind: int, row: Bytes, above: Bytes, out: Bytes, step: int) -> None:
    """Undo the PNG filter `kind` of one row, into `out`.

    The three rows are equally long. Indices are unsigned, which spares Numba's wrapping.
    """
    size, back = np.uint64(len(out)), np.uint64(step)
    for i in range(size if kind in (_NONE, _UP) else back):
        up = above[i] if kind in (_UP, _PAETH) else above[i] >> 1 if kind == _AVERAGE else 0
        out[i] = row[i] + up
    if kind == _SUB:
        for i in range(back, size):
            out[i] = row[i] + out[i - back]
    elif kind == _AVERAGE:
        for i in range(back, size):
            out[i] = row[i] + (np.int32(out[i - back]) + np.int32(above[i]) >> 1)
    elif kind == _PAETH:
        for i in range(back, size):
            a, b, c = np.int32(out[i - back]), np.int32(above[i]), np.int32(above[i - back])
            from_a, from_b, from_c = abs(b - c), abs(a - c), abs(a + b - 2 * c)
            nearer = b if from_b <= from_c else c
            out[i] = row[i] + (a if from_a <= min(from_b, from_c) else nearer)


@kernel(
    "(uint8[::1], int64[:, ::1], uint8[::1], int64, uint64, uint8[:, :, ::1])",
    True,
    ["backends/numba/primitives/calls"],
)
def _decode(data: Bytes, spans: Ints, opening: Bytes, step: int, address: int, out: Bytes) -> Mask:
    count, height, row_bytes = out.shape
    done, zeros = np.zeros(count, np.bool_), np.zeros(row_bytes, np.uint8)
    stream = np.empty((spans[:, 1] - spans[:, 0]).max(), np.uint8)
    filtered, room = np.empty((height, 1 + row_bytes), np.uint8), np.empty(1, np.int64)
    for image in range(count):
        size = _join_stream(data[spans[image, 0] : spans[image, 1]], opening, stream)
        room[0] = filtered.size
        arguments = filtered.ctypes.data, room.ctypes.data, stream.ctypes.data, size
        if (
            uncompress(address, arguments)
            or room[0] != filtered.size
            or filtered[:, 0].max() > _PAETH
        ):
            continue
        for y in range(height):
            above = out[image, y - 1] if y else zeros
            _unfilter(filtered[y, 0], filtered[y, 1:], above, out[image, y], step)
        done[image] = True
    return done
