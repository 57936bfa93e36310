"""Reading an image's orientation and colour profile, as Pillow keeps them in its `info`.

Transforms such as `ImageOps.exif_transpose` look there, and our decoders give only pixels.
"""

from __future__ import annotations

import contextlib
import io
import pickle
from typing import Any

from PIL import Image

from tfbridge.example.wire import Buffer

# Not "transparency", which converting to RGB uses up.
_INFO_KEYS = "exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp", "icc_profile"
# Not TIFF, which Pillow turns upright as it decodes it. That must not be done again.
_FORMATS = "JPEG", "PNG", "WEBP"
# These are ignored, because decoding reports any damage.
_UNREADABLE = OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError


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


def _to_builtin(value: object) -> object:
    """Convert Pillow's subclasses of `str`, such as a PNG's iTXt, to `str`."""
    if isinstance(value, str):
        return str(value)
    return value
