"""Taking vectors of pixels apart, and putting them together."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.vectors import cast, least, most
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows

Image = NDArray[np.int32]


@helper(inline=True)
def size_of(row: Rows) -> tuple[int, int]:
    return int(row[op.HEIGHT]), int(row[op.WIDTH])


@helper(inline=True)
def split(pixels: Any) -> tuple[Any, Any, Any]:
    return pixels & 0xFF, pixels >> 8 & 0xFF, pixels >> 16 & 0xFF


@helper(inline=True)
def split_floats(pixels: Any) -> tuple[Any, Any, Any]:
    red, green, blue = split(pixels)
    return cast(red, np.float32), cast(green, np.float32), cast(blue, np.float32)


@helper(inline=True)
def clamped(levels: Any) -> Any:
    return least(most(levels, 0), 255)


@helper(inline=True)
def joined(red: Any, green: Any, blue: Any) -> Any:
    """Return pixels of these levels, each clamped."""
    return clamped(red) | clamped(green) << 8 | clamped(blue) << 16


@helper(inline=True)
def joined_floats(red: Any, green: Any, blue: Any) -> Any:
    """Return pixels of these levels, each clamped and truncated."""
    low, middle = cast(clamped(red), np.int32), cast(clamped(green), np.int32)
    return low | middle << 8 | cast(clamped(blue), np.int32) << 16


@helper(inline=True)
def mirrored(place: int, size: int, mode: int) -> int:
    """Return the place inside an axis whose pixel a padding mode repeats at `place`."""
    if mode == op.EDGE or size == 1:
        return min(max(place, 0), size - 1)
    period = 2 * size - 2 if mode == op.REFLECT else 2 * size
    place %= period
    return place if place < size else period - place - int(mode == op.SYMMETRIC)
