"""One image file as an ImageNet-style record."""

from __future__ import annotations

import io
import os
import pathlib
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tfbridge.errors import CorruptRecordError
from tfbridge.tools.images.annotations import SIDES, Box, canonical
from tfbridge.tools.images.shrinking import Shrinker
from tfbridge.vision.decode import decode_image
from tfbridge.vision.jpeg_header import MAGIC

IMAGE_KEY = "image/encoded"
_MAX_JPEG_SIDE = 65500


class Outcome(NamedTuple):
    """A file's features, or why there are none, and what was done to its image."""

    record: dict[str, Any] | str
    was_converted: bool = False
    was_resized: bool = False


def read_record(
    root: str,
    image: str,
    labels: dict[str, int],
    boxes: list[Box],
    in_pixels: bool,
    shrinker: Shrinker | None,
) -> Outcome:
    """Return the outcome for the file `image`, whose path is within `root`."""
    if os.sep not in image:
        return Outcome("it is in no class folder")
    try:
        data = pathlib.Path(root, image).read_bytes()
        pixels = _pixels(data)
    except OSError as error:
        return Outcome(str(error.strerror or error))
    except CorruptRecordError as error:
        return Outcome(str(error).partition(". Replace")[0])
    height, width = pixels.shape[:2]
    if max(height, width) > _MAX_JPEG_SIDE:
        return Outcome(f"{width} x {height} pixels is too large for JPEG")
    corners = np.array(boxes, np.float64).reshape(-1, 4)
    if in_pixels:
        # Annotations that count from 1 reach one pixel past the edge.
        if (corners > np.array([width, height] * 2) + 1).any():
            return Outcome(f"a box lies outside its {width} x {height} pixels")
        corners = np.minimum(corners / ([width, height] * 2), 1)
    is_jpeg, name = data.startswith(MAGIC), canonical(image.partition(os.sep)[0])
    is_resized = shrinker is not None and min(height, width) > shrinker.short_side
    if shrinker and is_resized:
        small = (
            shrinker.from_jpeg(data) if is_jpeg else shrinker.from_pixels(Image.fromarray(pixels))
        )
        data, (height, width) = small.data, small.after or (height, width)
    features = {
        IMAGE_KEY: data if is_jpeg or is_resized else _as_jpeg(pixels),
        "image/format": "JPEG",
        "image/height": height,
        "image/width": width,
        "image/filename": os.fsencode(image),
        "image/class/label": labels[name],
        "image/class/text": name.encode(errors="surrogateescape"),
        **{f"image/object/bbox/{side}": values for side, values in zip(SIDES, corners.T)},
    }
    return Outcome(features, not is_jpeg, is_resized)


def _pixels(data: bytes) -> Any:
    """Return an image's 8-bit pixels. Pillow reads TIFF, AVIF and PPM; `decode_image` the rest."""
    Image.init()
    rarer: list[str] = [name for name in ("TIFF", "AVIF", "PPM") if name in Image.OPEN]
    try:
        image = Image.open(io.BytesIO(data), formats=rarer)
    except (OSError, ValueError, Image.DecompressionBombError):
        return decode_image(data)
    if image.mode in ("I", "F"):
        raise OSError("it has 32-bit samples, whose range is unknown")
    try:
        if image.mode.startswith("I;16"):
            return (np.array(image) >> 8).astype(np.uint8)
        return np.array(image.convert("RGB"))
    except (ValueError, SyntaxError, RuntimeError) as error:
        raise OSError(str(error)) from None


def _as_jpeg(pixels: Any) -> bytes:
    """Return pixels as JPEG, the only format that TensorFlow's training pipeline decodes."""
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=95, subsampling=0)
    return encoded.getvalue()
