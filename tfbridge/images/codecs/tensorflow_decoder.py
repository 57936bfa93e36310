"""Decoding an image with TensorFlow's own op, for `backend="tensorflow"`."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Array
from tfbridge.host.tensorflow_runtime import import_tensorflow, on_cpu

tf = import_tensorflow()


def decode(data: memoryview, channels: int, dtype: str) -> Array | None:
    """Decode an image with `tf.io.decode_image`, or return None if that refuses it."""
    needs_alpha = channels == 4 and bytes(data[:2]) == b"\xff\xd8"
    with on_cpu():
        try:
            image = tf.io.decode_image(
                bytes(data), channels - needs_alpha, tf.as_dtype(dtype), expand_animations=False
            )
        except tf.errors.InvalidArgumentError:
            return None
        if needs_alpha:
            image = tf.pad(image, [[0, 0], [0, 0], [0, 1]], constant_values=255)
        return np.array(image)
