"""Views: the crop, flip and resize that make an output from its image.

A batch of views is an array with a row of `CropSpec` fields for each image.
"""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Ints, Mask
from tfbridge.images.imagenet.protocols import CropSpec


def cropped(crops: Ints, flips: Mask, side: int) -> Ints:
    """Return training views: each crop, flipped if `flips` says so, resized to `side` squared."""
    views = np.zeros((len(crops), len(CropSpec._fields)), np.int64)
    views[:, :4], views[:, 4], views[:, 5:7] = crops, flips, side
    return views


def centred(sizes: Ints, short_side: int, side: int) -> Ints:
    """Return evaluation views: resize to `short_side`, and keep the central square of `side`."""
    # float32 and truncation, as in TensorFlow: the short side sometimes comes out one less.
    lengths = sizes.astype(np.float32)
    scales = np.float32(short_side) / lengths.min(axis=1, keepdims=True)
    resized = np.maximum((lengths * scales).astype(np.int64), side)
    views = np.zeros((len(sizes), len(CropSpec._fields)), np.int64)
    views[:, 2:4], views[:, 5:7], views[:, 7:] = sizes, resized, (resized - side) // 2
    return views


def areas_needed(views: Ints, side: int) -> Ints:
    """Return the top, left, bottom and right of the pixels that each view depends on.

    A flipped view keeps all columns of its crop.
    """
    corners, sizes, resized, kept = views[:, :2], views[:, 2:4], views[:, 5:7], views[:, 7:]
    # The next pixel is blended in, and one more on each side allows for rounding in float32.
    first = np.maximum(kept * sizes // resized - 1, 0)
    stop = np.minimum((kept + side - 1) * sizes // resized + 3, sizes)
    is_flipped = views[:, 4] > 0
    first[is_flipped, 1], stop[is_flipped, 1] = 0, sizes[is_flipped, 1]
    return np.concatenate([corners + first, corners + stop], axis=1)
