"""Turning rows of samples into RGBA, with libjpeg's chroma upsampling and colour conversion.

Samples are from -128 to 127, and rows are given by their positions in `memory`. Upsampling blends
three parts of the nearest sample with one of the next nearest, along each subsampled axis. Each
function may read and write up to `WIDE` samples past a row's end.
"""

from __future__ import annotations

from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.shuffles import (
    interleave,
    join_halves,
    pair_up,
    weigh_pairs,
)
from tfbridge.backends.numba.primitives.vectors import (
    WIDE,
    Vector,
    load_wide,
    maximum,
    minimum,
    store,
)
from tfbridge.images.codecs.jpeg_kernels.dct import multiply_high
from tfbridge.images.codecs.jpeg_kernels.scan import Shorts

_OPAQUE = -256  # An int16 whose high byte is 255.

# The fractional parts of the conversion's factors, in 65536ths. The whole parts are added apart.
_RED_FROM_CR = 26345  # 1.402 - 1
_BLUE_FROM_CB = -14942  # 1.772 - 2
_GREEN_FROM_CB = -22554  # -0.344
_GREEN_FROM_CR = 18734  # -0.714 + 1


@helper()
def upsample_vertically(memory: Shorts, near: int, far: int, width: int, y: int, out: int) -> None:
    """Write row `y` of chroma that is subsampled only vertically, from its two nearest rows."""
    for x in range(0, width, WIDE):
        total = load_wide(memory, near + x) * 3 + load_wide(memory, far + x)
        store(memory, out + x, (total + (1 + (y & 1))) >> 2)  # libjpeg alternates its rounding.


@helper()
def upsample_horizontally(
    memory: Shorts, near: int, far: int, width: int, is_tall: bool, spare_row: int, out: int
) -> None:
    """Write a row of chroma twice as wide, after blending the rows `near` and `far`.

    Those are the same row unless the chroma `is_tall`: subsampled vertically too.
    """
    blended = spare_row + WIDE
    for x in range(0, width, WIDE):
        store(memory, blended + x, load_wide(memory, near + x) * 3 + load_wide(memory, far + x))
    # The samples at the two ends stand for their missing neighbours.
    first_sample = memory[blended]
    last_sample = memory[blended + width - 1]
    memory[blended - 1] = first_sample
    memory[blended + width] = last_sample
    even_rounding, odd_rounding = (8, 7) if is_tall else (4, 8)
    for x in range(0, width, WIDE):
        nearest = load_wide(memory, blended + x) * 3
        even = (nearest + load_wide(memory, blended + x - 1) + even_rounding) >> 4
        odd = (nearest + load_wide(memory, blended + x + 1) + odd_rounding) >> 4
        store(memory, out + 2 * x, interleave(even, odd))


@helper(inline=True)
def _clamp(values: Vector) -> Vector:
    clamped: Vector = minimum(maximum(values, 0), 255)
    return clamped


@helper(inline=True)
def _green_part(chroma_pairs: Vector) -> Vector:
    rounded: Vector = weigh_pairs(chroma_pairs, _GREEN_FROM_CB, _GREEN_FROM_CR) + (1 << 15)
    return rounded >> 16


@helper()
def write_colour(
    memory: Shorts, rows: tuple[int, int, int], width: int, out: Shorts, start: int
) -> None:
    """Convert the `rows` of Y, Cb and Cr, and write each pixel as two int16 from `start` on."""
    luma_row, cb_row, cr_row = rows
    for x in range(0, width, WIDE):
        luma = load_wide(memory, luma_row + x) + 128
        cb = load_wide(memory, cb_row + x)
        cr = load_wide(memory, cr_row + x)
        # Doubling the chroma keeps one more bit of the product, with which to round it.
        red = luma + cr + ((multiply_high(cr + cr, _RED_FROM_CR) + 1) >> 1)
        blue = luma + cb + cb + ((multiply_high(cb + cb, _BLUE_FROM_CB) + 1) >> 1)
        low_pairs, high_pairs = pair_up(cb, cr)
        green = luma - cr + join_halves(_green_part(low_pairs), _green_part(high_pairs))
        red_and_green = _clamp(red) | (_clamp(green) << 8)
        store(out, start + 2 * x, interleave(red_and_green, _clamp(blue) | _OPAQUE))


@helper()
def write_grey(memory: Shorts, luma_row: int, width: int, out: Shorts, start: int) -> None:
    """Do what `write_colour` does, for an image without chroma."""
    for x in range(0, width, WIDE):
        luma = load_wide(memory, luma_row + x) + 128
        store(out, start + 2 * x, interleave(luma | (luma << 8), luma | _OPAQUE))
