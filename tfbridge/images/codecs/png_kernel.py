"""The kernels that undo a PNG's filters, and that decode a batch of same-size PNGs in one call.

For small images, Python's overhead is the main cost. The system's zlib inflates the data, and the
kernel undoes the filters. What is not a plain 8-bit PNG of that size is left to Pillow.
"""

from __future__ import annotations

import struct
import zlib

import numpy as np

from tfbridge.arrays import Bytes, Ints, Mask
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.primitives.calls import address_of, uncompress

_MAGIC = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPE_OF_CHANNELS = {1: 0, 3: 2, 4: 6}
# A chunk is its length and its type, its content, and a CRC.
_CHUNK_PREFIX_BYTES = 8
_CHUNK_OVERHEAD = 12
_IDAT = int.from_bytes(b"IDAT", "big")
_IEND = int.from_bytes(b"IEND", "big")
_TRNS = int.from_bytes(b"tRNS", "big")
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)  # The filter types.

# From the zlib that Python itself uses, unless that hides its symbols.
_UNCOMPRESS = address_of("uncompress", getattr(zlib, "__file__", None), "libz.so.1")


def decode_batch(data: memoryview, spans: Ints, out: Bytes) -> Mask:
    """Decode the PNG in each span into `out`, [n, height, width, channels].

    Return a mask of the images that it filled.
    """
    count, height, width, channels = out.shape
    if not (_UNCOMPRESS and out.size):
        return np.zeros(count, bool)
    prefix = np.frombuffer(bytearray(_expected_prefix(height, width, channels)), np.uint8)
    buffer = np.frombuffer(data, np.uint8)
    images = out.reshape(count, height, -1)
    return _decode(buffer, np.ascontiguousarray(spans), prefix, channels, _UNCOMPRESS, images)


def _expected_prefix(height: int, width: int, channels: int) -> bytes:
    """Return the signature and the IHDR chunk of an 8-bit PNG that is not interlaced."""
    content = struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPE_OF_CHANNELS[channels], 0, 0, 0)
    chunk = b"IHDR" + content
    return _MAGIC + struct.pack(">I", len(content)) + chunk + struct.pack(">I", zlib.crc32(chunk))


@helper(boundscheck=True)
def _read_uint32(data: Bytes, position: int) -> int:
    value = 0
    for i in range(4):
        value = (value << 8) | np.int64(data[position + i])  # type: ignore[assignment]
    return value


@helper(boundscheck=True)
def _join_data_chunks(png: Bytes, prefix: Bytes, stream: Bytes) -> int:
    """Join a PNG's IDAT chunks into `stream`, and return their size.

    Return 0 unless the PNG starts with `prefix`, is whole, and has no transparent colour.
    """
    position = len(prefix)
    size = 0
    if len(png) < position:
        return 0
    for i in range(position):
        if png[i] != prefix[i]:
            return 0
    while position + _CHUNK_PREFIX_BYTES <= len(png):
        length = _read_uint32(png, position)
        chunk_type = _read_uint32(png, position + 4)
        start = position + _CHUNK_PREFIX_BYTES
        if chunk_type == _IEND:
            return size
        if chunk_type == _TRNS or start + length > len(png):
            return 0
        if chunk_type == _IDAT:
            for byte in png[start : start + length]:
                stream[size] = byte
                size += 1
        position += length + _CHUNK_OVERHEAD
    return 0


@helper()
def _unfilter(filter_type: int, row: Bytes, above: Bytes, out: Bytes, channels: int) -> None:
    """Undo the filter of one row, into `out`. `above` is the previous row, already unfiltered.

    A filter stores each byte's difference from a prediction by its neighbours. The three rows are
    equally long. Indices are unsigned, which spares Numba's handling of negative ones.
    """
    size = np.uint64(len(out))
    pixel_bytes = np.uint64(channels)
    # The bytes that need no left neighbour: all for two filters, and else the first pixel's.
    for i in range(size if filter_type in (_NONE, _UP) else pixel_bytes):
        if filter_type in (_UP, _PAETH):
            prediction = above[i]
        else:
            prediction = above[i] >> 1 if filter_type == _AVERAGE else 0
        out[i] = row[i] + prediction
    if filter_type == _SUB:
        for i in range(pixel_bytes, size):
            out[i] = row[i] + out[i - pixel_bytes]
    elif filter_type == _AVERAGE:
        for i in range(pixel_bytes, size):
            out[i] = row[i] + ((np.int32(out[i - pixel_bytes]) + np.int32(above[i])) >> 1)
    elif filter_type == _PAETH:  # It predicts the neighbour that is nearest to left + up - corner.
        for i in range(pixel_bytes, size):
            left = np.int32(out[i - pixel_bytes])
            up = np.int32(above[i])
            corner = np.int32(above[i - pixel_bytes])
            from_left = abs(up - corner)
            from_up = abs(left - corner)
            from_corner = abs(left + up - 2 * corner)
            up_or_corner = up if from_up <= from_corner else corner
            out[i] = row[i] + (left if from_left <= min(from_up, from_corner) else up_or_corner)


@kernel("(Array(uint8, 2, 'C', readonly=True), int64)")
def unfilter(filtered: Bytes, pixel_bytes: int) -> Bytes:
    """Return the rows of an inflated PNG with their filters undone, or none if one is unknown."""
    out = np.empty((len(filtered), filtered.shape[1] - 1), np.uint8)
    zero_row = np.zeros(out.shape[1], np.uint8)
    for y in range(len(filtered)):
        if filtered[y, 0] > _PAETH:
            return out[:0]
        above = out[y - 1] if y else zero_row
        _unfilter(filtered[y, 0], filtered[y, 1:], above, out[y], pixel_bytes)
    return out


@kernel(
    "(uint8[::1], int64[:, ::1], uint8[::1], int64, uint64, uint8[:, :, ::1])",
    boundscheck=True,
    uses=["backends/numba/primitives/calls"],
)
def _decode(
    data: Bytes, spans: Ints, prefix: Bytes, channels: int, uncompress_address: int, out: Bytes
) -> Mask:
    count, height, row_bytes = out.shape
    is_decoded = np.zeros(count, np.bool_)
    zero_row = np.zeros(row_bytes, np.uint8)
    stream = np.empty((spans[:, 1] - spans[:, 0]).max(), np.uint8)
    filtered = np.empty((height, 1 + row_bytes), np.uint8)  # A row starts with its filter type.
    inflated_size = np.empty(1, np.int64)  # zlib reads the room from it, and writes the size.
    for image in range(count):
        stream_size = _join_data_chunks(data[spans[image, 0] : spans[image, 1]], prefix, stream)
        inflated_size[0] = filtered.size
        error_code = uncompress(
            uncompress_address,
            (filtered.ctypes.data, inflated_size.ctypes.data, stream.ctypes.data, stream_size),
        )
        if error_code or inflated_size[0] != filtered.size or filtered[:, 0].max() > _PAETH:
            continue
        for y in range(height):
            above = out[image, y - 1] if y else zero_row
            _unfilter(filtered[y, 0], filtered[y, 1:], above, out[image, y], channels)
        is_decoded[image] = True
    return is_decoded
