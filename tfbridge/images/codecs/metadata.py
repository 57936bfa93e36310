"""Reading an image's orientation and colour profile, as Pillow keeps them in its `info`.

Transforms such as `ImageOps.exif_transpose` look there, and our decoders give only pixels.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import struct
from typing import Any

from PIL import ExifTags, Image, ImageOps

from tfbridge.example.wire import Buffer
from tfbridge.images.codecs.jpeg_header import MAGIC

# Not "transparency", which converting to RGB uses up.
_INFO_KEYS = "exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp", "icc_profile"
# Not TIFF, which Pillow turns upright as it decodes it. That must not be done again.
_FORMATS = "JPEG", "PNG", "WEBP"
# These are ignored, because decoding reports any damage.
_UNREADABLE = OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError
_ORIENTATIONS = range(1, 9)
_SEGMENT_PREFIX = struct.Struct(">HH")  # A JPEG segment's marker and length.
_SEGMENT_MARKERS = range(0xFFC0, 0xFFFF)
_APP1 = 0xFFE1
_START_OF_SCAN = 0xFFDA


def read_metadata(data: Buffer) -> bytes:
    """Return an image file's orientation and colour profile, packed for `unpack_metadata`."""
    with contextlib.suppress(*_UNREADABLE), Image.open(io.BytesIO(data), formats=_FORMATS) as image:
        if image.format == "PNG" and "exif" not in image.info and b"eXIf" in bytes(data):
            image.load()  # That chunk comes after the pixels.
        info = {key: _to_builtin(image.info[key]) for key in _INFO_KEYS if key in image.info}
        return pickle.dumps(info)
    return b""


def unpack_metadata(packed: bytes) -> dict[Any, Any]:
    """Return the entries for an image's `info`, from what `read_metadata` gave."""
    return pickle.loads(packed) if packed else {}


def read_orientation(data: Buffer) -> int:
    """Return the orientation that `ImageOps.exif_transpose` would undo, or 0 if there is none."""
    if data[:3] == MAGIC and not _may_have_exif(data):  # Pillow would take many times as long.
        return 0
    with contextlib.suppress(*_UNREADABLE, struct.error):
        exif = _image_with(unpack_metadata(read_metadata(data))).getexif()
        orientation = exif.get(ExifTags.Base.Orientation)
        if orientation is not None and orientation in _ORIENTATIONS:
            return int(orientation)
    return 0


def without_orientation(info: dict[Any, Any]) -> dict[Any, Any]:
    """Return the `info` that an image has once it has been turned upright."""
    image = _image_with(info)
    with contextlib.suppress(*_UNREADABLE, struct.error):
        ImageOps.exif_transpose(image, in_place=True)
    return image.info


def _image_with(info: dict[Any, Any]) -> Image.Image:
    image = Image.new("L", (1, 1))
    image.info.update(info)
    return image


def _may_have_exif(jpeg: Buffer) -> bool:
    """Return False if a JPEG's segments reach its scan without one for EXIF or XMP."""
    position = 2
    while position + _SEGMENT_PREFIX.size <= len(jpeg):
        marker, length = _SEGMENT_PREFIX.unpack_from(jpeg, position)
        if marker == _START_OF_SCAN:
            return False
        if marker == _APP1 or marker not in _SEGMENT_MARKERS:
            break
        position += 2 + length
    return True


def _to_builtin(value: object) -> object:
    """Convert Pillow's subclasses of `str`, such as a PNG's iTXt, to `str`."""
    if isinstance(value, str):
        return str(value)
    return value
