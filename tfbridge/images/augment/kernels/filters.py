"""The operations that mix neighbouring pixels: sharpness and two blurs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy import float32 as f32

from tfbridge.arrays import Floats, Ints
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.vectors import LANES, cast, load, repeated, store
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels.channels import (
    Image,
    joined,
    joined_floats,
    mirrored,
    size_of,
    split,
    split_floats,
)
from tfbridge.images.augment.kernels.colour import blended

_RED_AND_BLUE, _GREEN = 0xFF00FF, 0xFF00  # Masked so, pixels add up without spilling over.
_NEGLIGIBLE_WEIGHT = 1e-8
_BOX_PASSES = 3


@helper(inline=True)
def _sums(red_and_blue: Any, green: Any) -> tuple[Any, Any, Any]:
    return cast(red_and_blue & 0xFFFF, f32), cast(green >> 8, f32), cast(red_and_blue >> 16, f32)


@helper(inline=True)
def _thirteenth(total: Any) -> Any:
    return cast(cast(total * (1 / 13) + 0.5, np.int32), f32)


def sharpness(image: Image, row: Rows, out: Image) -> bool:
    """Move away from a smoothed image, in which a pixel counts 5 times and each neighbour once."""
    (height, width), factor = size_of(row), f32(row[op.AMOUNT])
    for at in range(width + 1, (height - 1) * width - 1, LANES):
        pixels = load(image, at)
        outer, middle = (pixels & _RED_AND_BLUE) << 2, (pixels & _GREEN) << 2
        for above in range(-1, 2):
            for before in range(-1, 2):
                near = load(image, at + above * width + before)
                outer, middle = outer + (near & _RED_AND_BLUE), middle + (near & _GREEN)
        red, green, blue = _sums(outer, middle)
        smooth = _thirteenth(red), _thirteenth(green), _thirteenth(blue)
        store(out, at, blended(smooth, pixels, factor))
    for y in range(height):  # The border stays as it is.
        for x in range(0, width, max(width - 1, 1) if 0 < y < height - 1 else 1):
            out[y * width + x] = image[y * width + x]
    return True


@helper(allocates=True)
def _bell(size: int, sigma: float) -> Floats:
    """Return a Gaussian's weights from its centre outwards, as far as they matter."""
    weights, total, count = np.empty(size // 2 + 1, f32), -1.0, 0
    for tap in range(len(weights)):
        total += 2 * math.exp(-0.5 * (tap / sigma) ** 2)
    for tap in range(len(weights)):
        weights[tap] = math.exp(-0.5 * (tap / sigma) ** 2) / total
        count += weights[tap] > _NEGLIGIBLE_WEIGHT
    return weights[:count]


@helper(inline=True)
def _across(line: Floats, at: int, weights: Floats) -> Any:
    total = load(line, at) * weights[0]
    for tap in range(1, len(weights)):
        total += (load(line, at - tap) + load(line, at + tap)) * weights[tap]
    return total + 0.5


def gaussian_blur(image: Image, row: Rows, out: Image) -> bool:
    """Blur as torchvision does: in floats, with the border reflected."""
    height, width = size_of(row)
    down = _bell(int(row[op.KERNEL]), row[op.AMOUNT])
    across = _bell(int(row[op.KERNEL + 1]), row[op.AMOUNT])
    margin, starts = len(across), np.empty((len(down), 2), np.int64)
    length = width + 2 * margin + LANES
    lines = np.zeros(3 * length, f32)
    for y in range(height):
        for tap in range(len(down)):
            starts[tap, 0] = mirrored(y - tap, height, op.REFLECT) * width
            starts[tap, 1] = mirrored(y + tap, height, op.REFLECT) * width
        for x in range(0, width, LANES):
            r, g, b = split_floats(load(image, y * width + x))
            red, green, blue = r * down[0], g * down[0], b * down[0]
            for tap in range(1, len(down)):
                above, below = load(image, starts[tap, 0] + x), load(image, starts[tap, 1] + x)
                outer = (above & _RED_AND_BLUE) + (below & _RED_AND_BLUE)
                r, g, b = _sums(outer, (above & _GREEN) + (below & _GREEN))
                red, green, blue = red + r * down[tap], green + g * down[tap], blue + b * down[tap]
            store(lines, margin + x, red)
            store(lines, length + margin + x, green)
            store(lines, 2 * length + margin + x, blue)
        for first in range(margin, len(lines), length):
            for tap in range(1, margin):
                lines[first - tap] = lines[first + tap]
                lines[first + width - 1 + tap] = lines[first + width - 1 - tap]
        for x in range(0, width, LANES):
            red, green = (
                _across(lines, margin + x, across),
                _across(lines, length + margin + x, across),
            )
            blue = _across(lines, 2 * length + margin + x, across)
            store(out, y * width + x, joined_floats(red, green, blue))
    return True


@helper()
def _box_radius(sigma: f32) -> f32:
    """Return the radius of the box that, passed three times, has that deviation."""
    variance = sigma * sigma / f32(_BOX_PASSES)
    whole = f32(math.floor((f32(math.sqrt(12.0 * variance + 1.0)) - 1.0) / 2.0))
    after = whole + f32(1)
    part = (whole + after) * (whole * after - f32(3) * variance)
    return f32(whole + part / (f32(6) * (variance - after * after)))


@helper()
def _box(image: Image, starts: Ints, width: int, radius: f32, out: Image, at: int) -> None:
    """Average the lines that begin at `starts`. The outermost two count only in part."""
    inner = int(f32(1 << 24) / (radius * f32(2) + f32(1)))
    outer = ((1 << 24) - (len(starts) - 2) * inner) // 2
    for x in range(0, width, LANES):
        red = green = blue = repeated(np.int32(1 << 23))
        for tap in range(len(starts)):
            r, g, b = split(load(image, starts[tap] + x))
            weight = inner if 0 < tap < len(starts) - 1 else outer
            red, green, blue = red + r * weight, green + g * weight, blue + b * weight
        store(out, at + x, joined(red >> 24 & 0xFF, green >> 24 & 0xFF, blue >> 24 & 0xFF))


def box_blur(image: Image, row: Rows, out: Image) -> bool:
    """Blur as Pillow does: three boxes across and then three down, with the border repeated."""
    (height, width), radius = size_of(row), _box_radius(f32(row[op.AMOUNT]))
    margin = int(radius) + 1
    line, starts = np.zeros(width + 2 * margin + LANES, np.int32), np.arange(2 * margin + 1)
    for y in range(height):
        source = image
        for _ in range(_BOX_PASSES):
            for x in range(width + 2 * margin):
                line[x] = source[y * width + min(max(x - margin, 0), width - 1)]
            _box(line, starts, width, radius, out, y * width)
            source = out
    source, target = out, image
    for _ in range(_BOX_PASSES):
        for y in range(height):
            for tap in range(len(starts)):
                starts[tap] = min(max(y + tap - margin, 0), height - 1) * width
            _box(source, starts, width, radius, target, y * width)
        source, target = target, source
    for at in range(height * width):
        out[at] = image[at]
    return True
