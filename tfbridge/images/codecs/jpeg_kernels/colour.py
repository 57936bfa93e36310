"""From rows of samples to RGBA: libjpeg's blending of subsampled chroma, and its conversion.

Rows are given by their places in `memory`. Each function may go up to `WIDE` past a row's end.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.vectors import (
    WIDE,
    cast,
    interleaved,
    least,
    load_wide,
    most,
    store,
)
from tfbridge.images.codecs.jpeg_kernels.dct import product
from tfbridge.images.codecs.jpeg_kernels.scan import Shorts

_OPAQUE = -256  # The high byte of an int16.


@helper()
def blend_down(memory: Shorts, near: int, far: int, width: int, y: int, out: int) -> None:
    """Write row `y` of chroma that is subsampled only vertically, from its two nearest rows."""
    for x in range(0, width, WIDE):
        total = load_wide(memory, near + x) * 3 + load_wide(memory, far + x)
        store(memory, out + x, total + (1 + (y & 1)) >> 2)


@helper()
def blend_across(
    memory: Shorts, near: int, far: int, width: int, is_tall: bool, spare: int, out: int
) -> None:
    """Write a row of chroma twice as wide. `far` is `near` unless the unit is tall too."""
    sums = spare + WIDE
    for x in range(0, width, WIDE):
        store(memory, sums + x, load_wide(memory, near + x) * 3 + load_wide(memory, far + x))
    memory[sums - 1], memory[sums + width] = memory[sums], memory[sums + width - 1]
    even_bias, odd_bias = (8, 7) if is_tall else (4, 8)
    for x in range(0, width, WIDE):
        own = load_wide(memory, sums + x) * 3
        even = own + load_wide(memory, sums + x - 1) + even_bias >> 4
        odd = own + load_wide(memory, sums + x + 1) + odd_bias >> 4
        store(memory, out + 2 * x, interleaved(even, odd))


@helper(inline=True)
def _level(values: Any) -> Any:
    return least(most(values, 0), 255)


@helper()
def write_colour(memory: Shorts, rows: Any, width: int, out: Shorts, at: int) -> None:
    """Write pixels, each as two int16, from the `rows` of Y, Cb and Cr."""
    for x in range(0, width, WIDE):
        y = load_wide(memory, rows[0] + x) + 128
        u, v = load_wide(memory, rows[1] + x), load_wide(memory, rows[2] + x)
        # The factors have 16 bits after the point, and their whole parts are added apart.
        r = y + v + (product(v + v, 26345) + 1 >> 1)
        b = y + u + u + (product(u + u, -14942) + 1 >> 1)
        both = cast(u, np.int32) * -22554 + cast(v, np.int32) * 18734 + (1 << 15)
        g = y - v + cast(both >> 16, np.int16)
        store(out, at + 2 * x, interleaved(_level(r) | _level(g) << 8, _level(b) | _OPAQUE))


@helper()
def write_grey(memory: Shorts, luma: int, width: int, out: Shorts, at: int) -> None:
    """As `write_colour`, for an image without chroma."""
    for x in range(0, width, WIDE):
        y = load_wide(memory, luma + x) + 128
        store(out, at + 2 * x, interleaved(y | y << 8, y | _OPAQUE))
