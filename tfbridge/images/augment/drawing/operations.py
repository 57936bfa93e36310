"""Operations: what is done to one image, with every random choice already made.

An image's operations are rows of float64. The first is a `RESAMPLE`, any `ERASE` rows come after
all others, and `END` closes the list. Every row has the height and width of its result.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float64]

(
    END,
    RESAMPLE,
    PAD,
    COVER,  # A rectangle of one colour.
    WARP,
    TENSOR_WARP,
    BRIGHTNESS,
    CONTRAST,
    SATURATION,
    SHARPNESS,
    HUE,
    TENSOR_HUE,
    SOLARIZE,
    SOLARIZE_ADD,
    POSTERIZE,
    AUTOCONTRAST,
    EQUALIZE,
    GAUSSIAN_BLUR,
    BOX_BLUR,  # Pillow's approximation of a Gaussian.
    ERASE,  # A rectangle of output values, after the conversion to floats.
    TOO_SMALL,  # These two take the place of END where the image does not suit the transform.
    TOO_LARGE,
) = range(22)

COLUMNS = 15
KIND, HEIGHT, WIDTH = range(3)
# RESAMPLE cuts out a box, resizes it, keeps a window of the result and flips that. Each of these is
# the column for the vertical axis, and the next is for the horizontal one.
BOX_AT, BOX, RESIZED, WINDOW_AT, FLIP = range(3, 13, 2)
FILTER, IS_VERTICAL_FIRST = 13, 14
# Other kinds give the same columns other meanings. A colour is 0xBBGGRR.
AMOUNT, ON_TENSOR, KERNEL = 3, 4, 5  # Of pixel operations; KERNEL is a pair.
INSET_AT, INSET, PAD_MODE, COLOUR = 3, 5, 7, 9  # Of PAD's source, or of a rectangle.
MATRIX = 3  # Of warps, with COLOUR and FILTER: six numbers, from the result to the source.
TABLE, KEY, IS_PER_PIXEL = 7, 8, 9  # Of ERASE.

NEAREST, BILINEAR, BICUBIC = range(3)  # Pillow's.
TENSOR_NEAREST, TENSOR_NEAREST_EXACT, TENSOR_BILINEAR, TENSOR_BICUBIC = range(3, 7)
TENSOR_FILTERS = "nearest", "nearest-exact", "bilinear", "bicubic"
PAD_MODES = "constant", "edge", "reflect", "symmetric"
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)
NO_COLOUR = -1

TABLE_SIZE = 1 << 14


class Encoding(NamedTuple):
    """How levels become output values.

    `tables` is [tables, channels, TABLE_SIZE], and holds each value's bits. The first table has the
    value of each level. The others have what an `ERASE` draws from.
    """

    tables: NDArray[np.uint32]
    item_size: int
    planar: bool


def noise_place(key: Any, place: Any) -> Any:
    """Return where in its table an erased value comes from, given its place in the image.

    Both are below 2**32, and may be integers, or int64 arrays or tensors.
    """
    mixed = (place * 0x3C6EF373 + key) & 0xFFFFFFFF
    mixed = ((mixed ^ mixed >> 16) * 0x7FEB352D) & 0xFFFFFFFF
    mixed = ((mixed ^ key ^ mixed >> 15) * 0x2C1B3C6D) & 0xFFFFFFFF
    mixed = ((mixed ^ mixed >> 15) * 0x297A2D39) & 0xFFFFFFFF
    return mixed >> 18
