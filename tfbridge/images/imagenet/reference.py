"""The reference for ImageNet's pixel work: TensorFlow's legacy bilinear resize, in NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from tfbridge.arrays import Array, Bytes, Floats, Ints
from tfbridge.images.imagenet.crop_sampler import sample_crops
from tfbridge.images.imagenet.protocols import CropSpec, PixelFormat

__all__ = ["decode", "jpegs", "render", "render_jpegs", "sample_crops"]

# The optional parts of `ImageNetKernels`.
decode = None
jpegs = None
render_jpegs = None


def render(rgba: Bytes, spec: Ints, pixel_format: PixelFormat, out: Array) -> None:
    """Crop, flip, resize and normalise an image into `out`. `spec` has `CropSpec`'s fields."""
    crop = CropSpec._make(spec.tolist())
    side = pixel_format.side
    above, below, y_weights = _compute_taps(crop.height, crop.resized_height, crop.keep_top, side)
    left, right, x_weights = _compute_taps(crop.width, crop.resized_width, crop.keep_left, side)
    if crop.flip:  # Before resizing: the grid is not symmetric.
        left = crop.width - 1 - left
        right = crop.width - 1 - right

    def resize_rows(row_numbers: NDArray[np.intp]) -> Floats:
        rows = rgba[crop.top + row_numbers]
        left_pixels = rows.take(crop.left + left, axis=1)[..., :3]
        right_pixels = rows.take(crop.left + right, axis=1)[..., :3]
        return _blend(left_pixels, right_pixels, x_weights[:, None])

    # Horizontally first, or the low bits differ from TensorFlow's.
    image = _blend(resize_rows(above), resize_rows(below), y_weights[:, None, None])
    image = (image - pixel_format.mean) / pixel_format.std
    encoded = _encode(image, pixel_format.dtype)
    if pixel_format.planar:
        encoded = encoded.transpose(2, 0, 1)
    out[...] = encoded


def _compute_taps(
    size: int, resized_size: int, first: int, count: int
) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
    """Return the two sources, and the second one's weight, for `count` outputs from `first` on."""
    # No half-pixel offset and no antialiasing: that is the legacy rule.
    scale = np.float32(size) / np.float32(resized_size)
    positions = np.arange(first, first + count, dtype=np.float32) * scale
    low = np.floor(positions)
    high = np.minimum(np.ceil(positions), size - 1)
    return np.minimum(low, high).astype(np.intp), high.astype(np.intp), positions - low


def _blend(first: Array, second: Array, weights: Floats) -> Floats:
    start = first.astype(np.float32, copy=False)
    blended: Floats = start + (second - start) * weights
    return blended


def _encode(image: Floats, dtype: str) -> Array:
    """Return the values to assign to an array that stores `dtype`."""
    if dtype == "uint8":
        return np.rint(image)
    if dtype == "bfloat16":  # The upper half of the bits, rounded to even.
        bits = image.view(np.int32)
        return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return image
