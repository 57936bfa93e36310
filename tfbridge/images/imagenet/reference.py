"""The reference for pixel work: TensorFlow's legacy bilinear resize, in NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from tfbridge.arrays import Array, Bytes, Floats, Ints
from tfbridge.images.imagenet.crop_sampler import sample_crops
from tfbridge.images.imagenet.protocols import CropSpec, PixelFormat

__all__ = ["decode", "jpegs", "render", "render_jpegs", "sample_crops"]

decode = jpegs = render_jpegs = None


def render(rgba: Bytes, fields: Ints, form: PixelFormat, out: Array) -> None:
    view = CropSpec(*fields.tolist())
    above, below, down = _taps(view.height, view.resized_height, view.keep_top, form.side)
    left, right, across = _taps(view.width, view.resized_width, view.keep_left, form.side)
    if view.flip:  # Before resizing: the grid is not symmetric.
        left, right = view.width - 1 - left, view.width - 1 - right

    def along(rows: NDArray[np.intp]) -> Floats:
        lines = rgba[view.top + rows]
        first, second = (lines.take(view.left + side, axis=1)[..., :3] for side in (left, right))
        return _blend(first, second, across[:, None])

    # Horizontally first, or the low bits differ from TensorFlow's.
    image = _blend(along(above), along(below), down[:, None, None])
    image = (image - form.mean) / form.std
    encoded = _encode(image, form.dtype)
    out[...] = encoded.transpose(2, 0, 1) if form.planar else encoded


def _taps(
    size: int, resized: int, first: int, count: int
) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
    # No half-pixel offset and no antialiasing: that is the legacy rule.
    position = np.arange(first, first + count, dtype=np.float32) * (
        np.float32(size) / np.float32(resized)
    )
    low, high = np.floor(position), np.minimum(np.ceil(position), size - 1)
    return np.minimum(low, high).astype(np.intp), high.astype(np.intp), position - low


def _blend(a: Array, b: Array, weight: Floats) -> Floats:
    start = a.astype(np.float32, copy=False)
    blended: Floats = start + (b - start) * weight
    return blended


def _encode(image: Floats, dtype: str) -> Array:
    if dtype == "uint8":
        return np.rint(image)
    if dtype == "bfloat16":  # The upper half of the bits, rounded to even.
        bits = image.view(np.int32)
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return image
