"""Decoding an image of whatever format its bytes say."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from tfbridge.errors import require_choice
from tfbridge.example.decode import as_buffer
from tfbridge.vision import pillow_formats
from tfbridge.vision.jpeg import decode_jpeg
from tfbridge.vision.jpeg_header import MAGIC, read_jpeg


def decode_image(data: bytes, channels: int = 3) -> NDArray[np.uint8]:
    """Decode JPEG, PNG, GIF, BMP or WebP to uint8 [H, W, C], with TensorFlow's pixels.

    `channels` is 1, 3, 4, or 0 for what the file has. As in TensorFlow, EXIF rotation is ignored.
    An animation gives its first frame.
    """
    require_choice("channels", channels, (0, 1, 3, 4))
    view = as_buffer(data)
    if view[:3] != MAGIC:
        return pillow_formats.with_channels(pillow_formats.decode(view), channels)
    jpeg = read_jpeg(view)
    return decode_jpeg(jpeg, channels or (1 if jpeg.components == 1 else 3))
