"""The layout of operations: what is done to one image, with every random choice already made.

An image's operations are rows of float64. The first is a `RESAMPLE`, any `ERASE` rows come after
all others, and `END` closes the list. Every row has the height and width of its result.

A level is the value of one channel of one pixel, from 0 to 255. Axis 0 is vertical, and 1 is
horizontal.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float64]

# The kinds of operation. Those named TENSOR follow torchvision's arithmetic for tensors.
(
    END,
    RESAMPLE,  # Cut out a box, resize it, keep a window of the result, and flip that.
    PAD,
    COVER,  # Fill a rectangle with one colour.
    WARP,
    TENSOR_WARP,
    TRANSPOSE,  # Exchange the rows and the columns.
    BRIGHTNESS,
    CONTRAST,
    SATURATION,
    SHARPNESS,
    HUE,
    TENSOR_HUE,
    SOLARIZE,
    SOLARIZE_ADD,
    POSTERIZE,
    PERMUTE,  # Reorder the channels.
    AUTOCONTRAST,
    EQUALIZE,
    GAUSSIAN_BLUR,
    BOX_BLUR,  # Pillow's approximation of a Gaussian.
    ERASE,  # Fill a rectangle with output values, after the conversion to floats.
    TOO_SMALL,  # These two take the place of END where the image does not suit the transform.
    TOO_LARGE,
) = range(24)

# The columns of every row. A pair is two columns: one for the vertical axis, and then one for the
# horizontal axis. So HEIGHT also serves as the pair that is the size of the result.
COLUMNS = 16
KIND, HEIGHT, WIDTH = range(3)
FOR_MASKS = 15  # What masks get in place of the FILTER of a RESAMPLE, or in place of a COLOUR.

# The other columns of RESAMPLE.
BOX_START = 3  # A pair: where the box starts in the source.
BOX = 5  # A pair: the size of the box.
RESIZED = 7  # A pair: the size that the box is resized to.
WINDOW_START = 9  # A pair: where the window starts in the resized box.
FLIP = 11  # A pair: whether the axis is flipped.
FILTER = 13
IS_VERTICAL_FIRST = 14

# Of the operations that change colours or sharpness.
AMOUNT = 3  # For PERMUTE, the source of each channel, as 0xBBGGRR.
ON_TENSOR = 4  # Whether to follow the arithmetic for tensors, and not Pillow's.
KERNEL = 5  # A pair: the size of a blur's kernel.

# Of PAD, COVER and ERASE. Their rectangle is where PAD's source goes, or what the others fill.
RECT_START = 3  # A pair: where the rectangle starts.
RECT_SIZE = 5  # A pair: the size of the rectangle. In a failure, it is the size that was asked for.
PAD_MODE = 7
COLOUR = 9  # As 0xBBGGRR.

# Of warps, which also have COLOUR and FILTER. The six numbers take a point of the result to the
# source: x to xx * x + xy * y + x0, and y to yx * x + yy * y + y0.
MATRIX = 3
IS_FUSED = 10  # Whether torch, on this processor, adds the second product without rounding it.
SOURCE = 11  # A pair: the size of the source.

# Of ERASE.
TABLE = 7  # Which table of the `Encoding` it takes values from.
KEY = 8  # The seed of its noise.
IS_PER_PIXEL = 9  # Whether each pixel has its own noise, and not just each channel.

# The values of FILTER.
NEAREST, BILINEAR, BICUBIC, LANCZOS = range(4)  # Pillow's.
TENSOR_NEAREST, TENSOR_NEAREST_EXACT, TENSOR_BILINEAR, TENSOR_BICUBIC = range(4, 8)
TENSOR_FILTERS = "nearest", "nearest-exact", "bilinear", "bicubic"
# The values of PAD_MODE.
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)
PAD_MODES = "constant", "edge", "reflect", "symmetric"
NO_COLOUR = -1

_TABLE_BITS = 14
TABLE_SIZE = 1 << _TABLE_BITS


class Encoding(NamedTuple):
    """How levels become output values.

    Attributes:
        tables: the bits of each value, as [tables, channels, TABLE_SIZE]. The first table has the
            value of each level. The others have the values that an `ERASE` draws from.
        item_size: the bytes in one output value.
        planar: whether the output is [C, H, W], and not [H, W, C].
    """

    tables: NDArray[np.uint32]
    item_size: int
    planar: bool


def noise_index(key: Any, position: Any) -> Any:
    """Hash the position of an erased value in its image to an index into a table of noise.

    Both arguments are below 2**32, and may be integers, or int64 arrays or tensors.
    """
    mixed = (position * 0x3C6EF373 + key) & 0xFFFFFFFF
    mixed = ((mixed ^ (mixed >> 16)) * 0x7FEB352D) & 0xFFFFFFFF
    mixed = ((mixed ^ key ^ (mixed >> 15)) * 0x2C1B3C6D) & 0xFFFFFFFF
    mixed = ((mixed ^ (mixed >> 15)) * 0x297A2D39) & 0xFFFFFFFF
    return mixed >> (32 - _TABLE_BITS)
