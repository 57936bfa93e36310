"""Splitting vectors of packed pixels into channels and joining them, and other shared helpers.

A pixel is an int32 with red in the lowest byte. A level is one channel's value, from 0 to 255.
"""

# Vector arithmetic exists only under Numba, so mypy cannot tell the types of its results.
# mypy: disable-error-code="no-any-return, return-value"

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.vectors import Vector, cast, maximum, minimum
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows

Image = NDArray[np.int32]
Channels = tuple[Vector, Vector, Vector]  # Red, green and blue.


@helper(inline=True)
def result_size(row: Rows) -> tuple[int, int]:
    """Return the height and width of an operation's result."""
    return int(row[op.HEIGHT]), int(row[op.WIDTH])


@helper(inline=True)
def split(pixels: Vector) -> Channels:
    """Return the levels of each channel, as int32."""
    return pixels & 0xFF, (pixels >> 8) & 0xFF, (pixels >> 16) & 0xFF


@helper(inline=True)
def split_floats(pixels: Vector) -> Channels:
    """Return the levels of each channel, as float32."""
    red, green, blue = split(pixels)
    return cast(red, np.float32), cast(green, np.float32), cast(blue, np.float32)


@helper(inline=True)
def clamp(levels: Vector) -> Vector:
    """Limit each lane to the range from 0 to 255."""
    return minimum(maximum(levels, 0), 255)


@helper(inline=True)
def join(red: Vector, green: Vector, blue: Vector) -> Vector:
    """Clamp levels that are integers, and pack them into pixels."""
    return clamp(red) | (clamp(green) << 8) | (clamp(blue) << 16)


@helper(inline=True)
def join_floats(red: Vector, green: Vector, blue: Vector) -> Vector:
    """Clamp and truncate levels that are floats, and pack them into pixels."""
    low_byte = cast(clamp(red), np.int32)
    middle_byte = cast(clamp(green), np.int32)
    return low_byte | (middle_byte << 8) | (cast(clamp(blue), np.int32) << 16)


@helper(inline=True)
def padding_source(position: int, size: int, mode: int) -> int:
    """Return which pixel of an axis a padding mode repeats at a position that may be outside it."""
    if mode == op.EDGE or size == 1:
        return min(max(position, 0), size - 1)
    # REFLECT does not repeat the pixel at the edge, and SYMMETRIC does.
    period = 2 * size - 2 if mode == op.REFLECT else 2 * size
    position %= period
    if position < size:
        return position
    return period - position - int(mode == op.SYMMETRIC)
