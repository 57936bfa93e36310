"""Decoding PNGs by handing their data straight to Pillow's decoder, without `Image.open`.

For a small image, `Image.open` takes longer than decoding, and it drops the low byte of 16-bit
colour. Anything unusual is declined, for `pillow_formats` to decode or to report.
"""

from __future__ import annotations

import struct
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tfbridge import limits
from tfbridge.arrays import Array, Bytes
from tfbridge.errors import CorruptRecordError
from tfbridge.example.wire import Buffer
from tfbridge.images.codecs import pillow_formats

MAGIC = b"\x89PNG\r\n\x1a\n"

_PREFIX = MAGIC + b"\0\0\0\rIHDR"  # With the length and the type of the first chunk.
_HEADER = struct.Struct(">IIBBBBBI")  # That chunk's content and CRC.
_HEADER_TYPE_OFFSET = 12  # The CRC covers the type too.
_DEPTH_OFFSET = 24
_CHUNK_PREFIX = struct.Struct(">I4s")
_CRC_BYTES = 4
_SIZE = struct.Struct(">II")
_GREY = 0
_PALETTE = 3
_CHANNELS_OF_COLOUR_TYPE = {_GREY: 1, _PALETTE: 1, 4: 2, 2: 3, 6: 4}
_MODE_OF_CHANNELS = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


class Png(NamedTuple):
    """The header and the compressed data of a PNG."""

    width: int
    height: int
    depth: int
    channels: int
    interlace: int
    transparent_colour: bytes | None  # Its samples, if the file has a tRNS chunk.
    stream: bytes
    has_palette: bool

    def decompress(self, mode: str, raw_mode: str) -> Bytes:
        """Return [H, W, C] in Pillow's `mode`, reading the stored pixels as `raw_mode`."""
        size = self.width, self.height
        image = Image.frombytes(mode, size, self.stream, "zip", raw_mode, self.interlace)
        samples = np.frombuffer(bytearray(image.tobytes()), np.uint8)
        return samples.reshape(self.height, self.width, -1)


def decode_plain(data: Buffer) -> Bytes | None:
    """Decode an 8-bit PNG with no palette or transparent colour. Return None for anything else."""
    png = parse(data)
    if png is None or png.depth != 8 or png.transparent_colour is not None:
        return None
    mode = _MODE_OF_CHANNELS[png.channels]
    try:
        return png.decompress(mode, mode)
    except ValueError:
        return None


def is_16_bit(data: Buffer) -> bool:
    """Return whether `data` is a PNG with 16 bits a sample."""
    return data[: len(_PREFIX)] == _PREFIX and data[_DEPTH_OFFSET : _DEPTH_OFFSET + 1] == b"\x10"


def read_size(data: Buffer) -> tuple[int, int] | None:
    """Return the height and width that a PNG's header claims, or None for any other file."""
    if data[: len(_PREFIX)] != _PREFIX or len(data) < len(_PREFIX) + _HEADER.size:
        return None
    width, height = _SIZE.unpack_from(data, len(_PREFIX))
    return height, width


def has_one_channel(data: Buffer) -> bool:
    """Return whether `data` is a PNG of grey levels or with a palette."""
    return read_size(data) is not None and data[_DEPTH_OFFSET + 1] in (_GREY, _PALETTE)


def decode_uint16(data: Buffer, channels: int) -> NDArray[np.uint16]:
    """Decode a PNG to uint16. As in TensorFlow, 8-bit samples are scaled to the full range."""
    if data[: len(MAGIC)] != MAGIC:
        raise _uint16_error(f"{len(data)} bytes starting {bytes(data[:12])!r}")
    if not is_16_bit(data):
        eight_bit = pillow_formats.with_channels(pillow_formats.decode(data), channels)
        return eight_bit.astype(np.uint16) * np.uint16(0x0101)
    png = parse(data)
    if png is None:
        raise _uint16_error("a truncated or damaged one")
    try:
        image = _decompress_16_bit(png).view(">u2").astype(np.uint16)
    except ValueError as error:
        raise _uint16_error(f"a truncated or damaged one ({error})") from None
    converted = pillow_formats.with_channels(image, channels)
    colour = png.transparent_colour
    lacks_alpha = png.channels in (1, 3)
    if channels == 4 and lacks_alpha and colour is not None and len(colour) == 2 * png.channels:
        is_transparent = (image == np.frombuffer(colour, ">u2")).all(axis=2)
        converted[is_transparent, 3] = 0
    return converted


def _decompress_16_bit(png: Png) -> Array:
    """Return the bytes of a 16-bit PNG's samples, big-endian, as [H, W, 2 * C]."""
    if png.channels <= 2:  # Filters work on bytes, so any mode with pixels of this size will do.
        mode = _MODE_OF_CHANNELS[2 * png.channels]
        return png.decompress(mode, mode)
    # Pillow keeps the byte that it takes for the high one. So read it in both byte orders.
    mode = _MODE_OF_CHANNELS[png.channels]
    high_bytes = png.decompress(mode, f"{mode};16B")
    low_bytes = png.decompress(mode, f"{mode};16L")
    return np.stack([high_bytes, low_bytes], axis=-1).reshape(png.height, png.width, -1)


def parse(data: Buffer, allows_palette: bool = False) -> Png | None:
    """Read a PNG's chunks. Return None if it is damaged, is no PNG, or has an unwanted palette."""
    position = len(_PREFIX) + _HEADER.size
    if data[: len(_PREFIX)] != _PREFIX or len(data) < position:
        return None
    header = _HEADER.unpack_from(data, len(_PREFIX))
    width, height, depth, colour_type, compression, filter_method, interlace, crc = header
    if crc != zlib.crc32(data[_HEADER_TYPE_OFFSET : position - _CRC_BYTES]):
        return None
    if compression != 0 or filter_method != 0 or interlace > 1:
        return None
    channels = _CHANNELS_OF_COLOUR_TYPE.get(colour_type)
    has_palette = colour_type == _PALETTE
    if channels is None or width == 0 or height == 0:
        return None
    if has_palette and not (allows_palette and depth <= 8):
        return None
    limits.require_pixels(height, width)

    data_chunks: list[Buffer] = []
    transparent_colour = None
    while position + _CHUNK_PREFIX.size <= len(data):
        length, chunk_type = _CHUNK_PREFIX.unpack_from(data, position)
        start = position + _CHUNK_PREFIX.size
        if chunk_type == b"IEND":
            stream = b"".join(data_chunks)
            return Png(
                width, height, depth, channels, interlace, transparent_colour, stream, has_palette
            )
        if chunk_type == b"IDAT":
            data_chunks.append(data[start : start + length])
        if chunk_type == b"tRNS":
            transparent_colour = bytes(data[start : start + length])
        position = start + length + _CRC_BYTES
    return None


def _uint16_error(found: str) -> CorruptRecordError:
    return CorruptRecordError(
        f"expected a whole PNG for a uint16 image, found {found}. Replace the image, or read its "
        "bytes with skip_decoding."
    )
