"""Decoding PNGs by handing their data straight to Pillow's decoder, without `Image.open`.

For a small image, `Image.open` takes longer than decoding, and it drops the low byte of 16-bit
colour. Anything unusual is declined, for that route to decode or to describe.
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

_START = MAGIC + b"\0\0\0\rIHDR"
_HEADER, _CHUNK = struct.Struct(">IIBBBBBI"), struct.Struct(">I4s")
_CHANNELS_OF_COLOUR_TYPE = {0: 1, 4: 2, 2: 3, 6: 4}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


class _Png(NamedTuple):
    width: int
    height: int
    depth: int
    channels: int
    interlace: int
    transparent: bytes | None  # The samples of the colour that is.
    stream: bytes

    def samples(self, mode: str, layout: str) -> Bytes:
        size = self.width, self.height
        image = Image.frombytes(mode, size, self.stream, "zip", layout, self.interlace)
        return np.frombuffer(bytearray(image.tobytes()), np.uint8).reshape(*size[::-1], -1)


def decode_plain(data: Buffer) -> Bytes | None:
    """Decode an 8-bit PNG with no palette or transparent colour. Anything else gives None."""
    png = _read(data)
    if png is None or png.depth != 8 or png.transparent is not None:
        return None
    try:
        return png.samples(_MODES[png.channels], _MODES[png.channels])
    except ValueError:
        return None


def is_deep(data: Buffer) -> bool:
    """Whether `data` is a PNG with 16 bits a sample."""
    return data[: len(_START)] == _START and data[24:25] == b"\x10"


def decode_deep(data: Buffer, channels: int) -> NDArray[np.uint16]:
    """Decode a PNG to uint16. As in TensorFlow, 8-bit samples are stretched to the full range."""
    if data[: len(MAGIC)] != MAGIC:
        raise _not_deep(f"{len(data)} bytes starting {bytes(data[:12])!r}")
    if not is_deep(data):
        shallow = pillow_formats.with_channels(pillow_formats.decode(data), channels)
        return shallow.astype(np.uint16) * np.uint16(257)
    png = _read(data)
    if png is None:
        raise _not_deep("a truncated or damaged one")
    try:
        image = _deep_samples(png).view(">u2").astype(np.uint16)
    except ValueError as error:
        raise _not_deep(f"a truncated or damaged one ({error})") from None
    converted = pillow_formats.with_channels(image, channels)
    if channels == 4 and len(png.transparent or b"") == 2 * png.channels and png.channels % 2:
        converted[(image == np.frombuffer(png.transparent or b"", ">u2")).all(axis=2), 3] = 0
    return converted


def _deep_samples(png: _Png) -> Array:
    if png.channels <= 2:  # Filters work on bytes, so any mode with pixels of this size will do.
        return png.samples(_MODES[2 * png.channels], _MODES[2 * png.channels])
    mode = _MODES[png.channels]
    high, low = png.samples(mode, f"{mode};16B"), png.samples(mode, f"{mode};16L")
    return np.stack([high, low], axis=-1).reshape(png.height, png.width, -1)


def _read(data: Buffer) -> _Png | None:
    position = len(_START) + _HEADER.size
    if data[: len(_START)] != _START or len(data) < position:
        return None
    width, height, depth, colour_type, compression, filters, interlace, crc = _HEADER.unpack_from(
        data, len(_START)
    )
    is_sound = crc == zlib.crc32(data[12 : position - 4]) and compression == filters == 0
    channels = _CHANNELS_OF_COLOUR_TYPE.get(colour_type)
    if not (is_sound and channels and interlace < 2 and width * height):
        return None
    limits.require_pixels(height, width)
    pieces: list[Buffer] = []
    transparent = None
    while position + _CHUNK.size <= len(data):
        length, kind = _CHUNK.unpack_from(data, position)
        if kind == b"IEND":
            stream = b"".join(pieces)
            return _Png(width, height, depth, channels, interlace, transparent, stream)
        if kind == b"IDAT":
            pieces.append(data[position + 8 : position + 8 + length])
        if kind == b"tRNS":
            transparent = bytes(data[position + 8 : position + 8 + length])
        position += length + 12
    return None


def _not_deep(found: str) -> CorruptRecordError:
    return CorruptRecordError(
        f"expected a whole PNG for a uint16 image, found {found}. Replace the image, or read its "
        "bytes with skip_decoding."
    )
