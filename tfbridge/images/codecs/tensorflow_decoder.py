"""Decoding an image with TensorFlow's op, for `backend="tensorflow"`."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Array
from tfbridge.host.tensorflow_runtime import import_tensorflow, on_cpu

tf = import_tensorflow()

_JPEG_START = b"\xff\xd8"


def decode(data: memoryview, channels: int, dtype: str) -> Array | None:
    """Decode an image with `tf.io.decode_image`, or return None if that refuses it."""
    # TensorFlow cannot decode a JPEG to four channels.
    needs_alpha = channels == 4 and bytes(data[:2]) == _JPEG_START
    decoded_channels = 3 if needs_alpha else channels
    with on_cpu():
        try:
            image = tf.io.decode_image(
                bytes(data), decoded_channels, tf.as_dtype(dtype), expand_animations=False
            )
        except tf.errors.InvalidArgumentError:
            return None
        if needs_alpha:
            image = tf.pad(image, [[0, 0], [0, 0], [0, 1]], constant_values=255)
        return np.array(image)
