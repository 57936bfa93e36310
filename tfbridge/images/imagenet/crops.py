"""Making the crop specs of a batch: the crop, flip and resize that turn each image into its output.

They are held as an array with a row of `CropSpec` fields for each image.
"""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Ints, Mask
from tfbridge.images.imagenet.protocols import CropSpec

# The columns of the array. Each slice is a pair, with the vertical one first.
CORNER = slice(0, 2)
_SIZE = slice(2, 4)
_CORNER_AND_SIZE = slice(0, 4)
_FLIP = 4
_RESIZED_SIZE = slice(5, 7)
_KEPT_CORNER = slice(7, 9)


def empty_specs(count: int) -> Ints:
    """Return `count` crop specs whose fields are all 0."""
    return np.zeros((count, len(CropSpec._fields)), np.int64)


def training_specs(crops: Ints, flips: Mask, side: int) -> Ints:
    """Return specs for training: take each crop, flip it if `flips` says so, and resize it.

    A crop is a top, left, height and width, and is resized to a square of `side`.
    """
    specs = empty_specs(len(crops))
    specs[:, _CORNER_AND_SIZE] = crops
    specs[:, _FLIP] = flips
    specs[:, _RESIZED_SIZE] = side
    return specs


def evaluation_specs(sizes: Ints, short_side: int, side: int) -> Ints:
    """Return specs for evaluation: resize to `short_side`, and keep the middle square of `side`."""
    # float32 and truncation, as in TensorFlow: the short side sometimes comes out one less.
    lengths = sizes.astype(np.float32)
    scales = np.float32(short_side) / lengths.min(axis=1, keepdims=True)
    resized_sizes = np.maximum((lengths * scales).astype(np.int64), side)
    specs = empty_specs(len(sizes))
    specs[:, _SIZE] = sizes
    specs[:, _RESIZED_SIZE] = resized_sizes
    specs[:, _KEPT_CORNER] = (resized_sizes - side) // 2
    return specs


def areas_needed(specs: Ints, side: int) -> Ints:
    """Return the top, left, bottom and right of the pixels that each output depends on.

    For a flipped crop, that takes in all its columns.
    """
    corners = specs[:, CORNER]
    sizes = specs[:, _SIZE]
    resized_sizes = specs[:, _RESIZED_SIZE]
    kept_corners = specs[:, _KEPT_CORNER]
    # The next pixel is blended in, and one more on each side allows for rounding in float32.
    first = np.maximum(kept_corners * sizes // resized_sizes - 1, 0)
    stop = np.minimum((kept_corners + side - 1) * sizes // resized_sizes + 3, sizes)
    is_flipped = specs[:, _FLIP] > 0
    first[is_flipped, 1] = 0
    stop[is_flipped, 1] = sizes[is_flipped, 1]
    return np.concatenate([corners + first, corners + stop], axis=1)
