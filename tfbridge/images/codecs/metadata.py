"""What Pillow keeps in an image's `info`, for steps such as `ImageOps.exif_transpose` to read."""

from __future__ import annotations

import contextlib
import io
import pickle
from typing import Any

from PIL import Image

from tfbridge.example.wire import Buffer

# Not "transparency", which converting to RGB uses up.
_KEYS = "exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp", "icc_profile"


def read_metadata(data: Buffer) -> bytes:
    """Return an image file's orientation and colour profile, packed for `unpack_metadata`."""
    # Decoding reports any damage.
    unreadable = OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError
    # Pillow turns a TIFF upright as it decodes it, so that must not be done again.
    formats = "JPEG", "PNG", "WEBP"
    with contextlib.suppress(*unreadable), Image.open(io.BytesIO(data), formats=formats) as image:
        if image.format == "PNG" and "exif" not in image.info and b"eXIf" in bytes(data):
            image.load()  # It comes after the pixels.
        return pickle.dumps({key: _plain(image.info[key]) for key in _KEYS if key in image.info})
    return b""


def unpack_metadata(packed: bytes) -> dict[Any, Any]:
    """Return the entries for an image's `info`, from what `read_metadata` gave."""
    return pickle.loads(packed) if packed else {}


def _plain(value: Any) -> Any:
    """Return a value with Pillow's subclasses of `str`, such as a PNG's iTXt, made plain."""
    return str(value) if isinstance(value, str) else value
