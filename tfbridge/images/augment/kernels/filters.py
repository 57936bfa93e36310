"""The operations that mix neighbouring pixels: sharpness and two blurs.

A tap is one of the neighbours in a weighted sum.
"""

# Vector arithmetic exists only under Numba, so mypy cannot tell the types of its results.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import math

import numpy as np
from numpy import float32 as f32

from tfbridge.arrays import Floats, Ints
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.vectors import LANES, Vector, broadcast, cast, load, store
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels.channels import (
    Channels,
    Image,
    join,
    join_floats,
    padding_source,
    result_size,
    split,
    split_floats,
)
from tfbridge.images.augment.kernels.colour import blend

# Under these masks, pixels add up without one channel spilling into the next.
_RED_AND_BLUE = 0xFF00FF
_GREEN = 0xFF00
_SMOOTHING_WEIGHT = 13  # A pixel counts 5 times, and each of its 8 neighbours once.
_NEGLIGIBLE_WEIGHT = 1e-8
_BOX_PASSES = 3
_BOX_BITS = 24  # After the point, in the weights of a box.


@helper(inline=True)
def _split_sums(red_and_blue: Vector, green: Vector) -> Channels:
    """Return sums of masked pixels as a vector of floats for each channel."""
    return cast(red_and_blue & 0xFFFF, f32), cast(green >> 8, f32), cast(red_and_blue >> 16, f32)


@helper(inline=True)
def _smoothed_level(total: Vector) -> Vector:
    """Divide a weighted sum of neighbours by its total weight, and round it."""
    return cast(cast(total * (1 / _SMOOTHING_WEIGHT) + 0.5, np.int32), f32)


def sharpness(image: Image, row: Rows, out: Image) -> bool:
    """Change the sharpness, by blending with a smoothed copy of the image."""
    height, width = result_size(row)
    factor = f32(row[op.AMOUNT])
    for i in range(width + 1, (height - 1) * width - 1, LANES):
        pixels = load(image, i)
        # The centre counts four times here, and once more in the loop.
        red_and_blue_sum = (pixels & _RED_AND_BLUE) << 2
        green_sum = (pixels & _GREEN) << 2
        for dy in range(-1, 2):
            for dx in range(-1, 2):
                neighbours = load(image, i + dy * width + dx)
                red_and_blue_sum += neighbours & _RED_AND_BLUE
                green_sum += neighbours & _GREEN
        red, green, blue = _split_sums(red_and_blue_sum, green_sum)
        smoothed = (_smoothed_level(red), _smoothed_level(green), _smoothed_level(blue))
        store(out, i, blend(smoothed, pixels, factor))
    for y in range(height):  # The border stays as it is.
        step = max(width - 1, 1) if 0 < y < height - 1 else 1
        for x in range(0, width, step):
            out[y * width + x] = image[y * width + x]
    return True


@helper(allocates=True)
def _gaussian_weights(size: int, sigma: float) -> Floats:
    """Return a Gaussian's weights from its centre outwards, as far as they matter."""
    weights = np.empty(size // 2 + 1, f32)
    total = -1.0  # The loop counts the centre twice.
    for tap in range(len(weights)):
        total += 2 * math.exp(-0.5 * (tap / sigma) ** 2)
    count = 0
    for tap in range(len(weights)):
        weights[tap] = math.exp(-0.5 * (tap / sigma) ** 2) / total
        count += int(weights[tap] > _NEGLIGIBLE_WEIGHT)
    return weights[:count]


@helper(inline=True)
def _blur_horizontally(line: Floats, start: int, weights: Floats) -> Vector:
    """Return the blurred levels from `start` on, plus a half so that truncating rounds them."""
    total = load(line, start) * weights[0]
    for tap in range(1, len(weights)):
        total += (load(line, start - tap) + load(line, start + tap)) * weights[tap]
    return total + 0.5


def gaussian_blur(image: Image, row: Rows, out: Image) -> bool:
    """Blur as torchvision does: in floats, with the border reflected."""
    height, width = result_size(row)
    y_weights = _gaussian_weights(int(row[op.KERNEL]), row[op.AMOUNT])
    x_weights = _gaussian_weights(int(row[op.KERNEL + 1]), row[op.AMOUNT])
    margin = len(x_weights)
    row_starts = np.empty((len(y_weights), 2), np.int64)  # Of each tap's rows above and below.
    line_length = width + 2 * margin + LANES
    lines = np.zeros(3 * line_length, f32)  # One row of each channel, with margins.
    for y in range(height):
        # Blur vertically, into `lines`.
        for tap in range(len(y_weights)):
            row_starts[tap, 0] = padding_source(y - tap, height, op.REFLECT) * width
            row_starts[tap, 1] = padding_source(y + tap, height, op.REFLECT) * width
        for x in range(0, width, LANES):
            red, green, blue = split_floats(load(image, y * width + x))
            red_sum = red * y_weights[0]
            green_sum = green * y_weights[0]
            blue_sum = blue * y_weights[0]
            for tap in range(1, len(y_weights)):
                above = load(image, row_starts[tap, 0] + x)
                below = load(image, row_starts[tap, 1] + x)
                red, green, blue = _split_sums(
                    (above & _RED_AND_BLUE) + (below & _RED_AND_BLUE),
                    (above & _GREEN) + (below & _GREEN),
                )
                red_sum += red * y_weights[tap]
                green_sum += green * y_weights[tap]
                blue_sum += blue * y_weights[tap]
            store(lines, margin + x, red_sum)
            store(lines, line_length + margin + x, green_sum)
            store(lines, 2 * line_length + margin + x, blue_sum)

        # Reflect each line into its margins.
        for first in range(margin, len(lines), line_length):
            for tap in range(1, margin):
                lines[first - tap] = lines[first + tap]
                lines[first + width - 1 + tap] = lines[first + width - 1 - tap]

        for x in range(0, width, LANES):
            red = _blur_horizontally(lines, margin + x, x_weights)
            green = _blur_horizontally(lines, line_length + margin + x, x_weights)
            blue = _blur_horizontally(lines, 2 * line_length + margin + x, x_weights)
            store(out, y * width + x, join_floats(red, green, blue))
    return True


@helper()
def _box_radius(sigma: f32) -> f32:
    """Return the radius of the box blur that, applied three times, has this standard deviation."""
    variance = sigma * sigma / f32(_BOX_PASSES)
    ideal_length = f32(math.sqrt(12.0 * variance + 1.0))
    whole = f32(math.floor((ideal_length - 1.0) / 2.0))
    next_whole = whole + f32(1)
    numerator = (whole + next_whole) * (whole * next_whole - f32(3) * variance)
    denominator = f32(6) * (variance - next_whole * next_whole)
    return f32(whole + numerator / denominator)


@helper()
def _average_lines(
    image: Image, starts: Ints, width: int, radius: f32, out: Image, out_start: int
) -> None:
    """Average the lines of pixels that begin at `starts`. The outermost two count only in part."""
    inner_weight = int(f32(1 << _BOX_BITS) / (radius * f32(2) + f32(1)))
    outer_weight = ((1 << _BOX_BITS) - (len(starts) - 2) * inner_weight) // 2
    for x in range(0, width, LANES):
        red_sum = green_sum = blue_sum = broadcast(np.int32(1 << (_BOX_BITS - 1)))  # A half.
        for tap in range(len(starts)):
            red, green, blue = split(load(image, starts[tap] + x))
            weight = inner_weight if 0 < tap < len(starts) - 1 else outer_weight
            red_sum += red * weight
            green_sum += green * weight
            blue_sum += blue * weight
        # The sums use all 32 bits, so the masks remove what the shifts copy from the sign.
        red = (red_sum >> _BOX_BITS) & 0xFF
        green = (green_sum >> _BOX_BITS) & 0xFF
        blue = (blue_sum >> _BOX_BITS) & 0xFF
        store(out, out_start + x, join(red, green, blue))


def box_blur(image: Image, row: Rows, out: Image) -> bool:
    """Blur as Pillow does: three boxes across and then three down, with the border repeated."""
    height, width = result_size(row)
    radius = _box_radius(f32(row[op.AMOUNT]))
    margin = int(radius) + 1
    line = np.zeros(width + 2 * margin + LANES, np.int32)
    starts = np.arange(2 * margin + 1)
    for y in range(height):
        source = image
        for _ in range(_BOX_PASSES):
            for x in range(width + 2 * margin):
                line[x] = source[y * width + min(max(x - margin, 0), width - 1)]
            _average_lines(line, starts, width, radius, out, y * width)
            source = out

    source = out
    target = image
    for _ in range(_BOX_PASSES):
        for y in range(height):
            for tap in range(len(starts)):
                starts[tap] = min(max(y + tap - margin, 0), height - 1) * width
            _average_lines(source, starts, width, radius, target, y * width)
        source, target = target, source
    for i in range(height * width):  # An odd number of passes leaves the result in `image`.
        out[i] = image[i]
    return True
