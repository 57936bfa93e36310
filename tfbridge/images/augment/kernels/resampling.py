"""Cropping, resizing and flipping, with the integer arithmetic of Pillow and of torch's uint8 path.

Both passes weigh vectors of eight pixels with one weight. Going down, those are neighbours in a
row. Going across, they are the same column of eight rows, so strips are transposed and back.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy import float32 as f32

from tfbridge.backends.numba.jit import helper, helpers_in
from tfbridge.backends.numba.primitives.vectors import LANES, load, load_columns, repeated, store
from tfbridge.images.augment.drawing import geometry
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels.channels import Image, joined, size_of, split

# A row of taps is one output's first source, its number of sources, and then their weights.
Taps = Image
_FIRST, _COUNT, _WEIGHTS = range(3)
_PILLOW_BITS = 22

helpers_in(geometry)


@helper(inline=True)
def _weight(distance: float, is_cubic: bool) -> float:
    x = abs(distance)
    if not is_cubic:
        return max(1.0 - x, 0.0)
    if x < 1.0:
        return (1.5 * x - 2.5) * x * x + 1
    return (((x - 5) * x + 8) * x - 4) * -0.5 if x < 2.0 else 0.0


@helper()
def _weigh(output: int, size: int, scale: float, is_cubic: bool, out: Rows) -> tuple[int, int]:
    """Write one output's weights, and return its first source and their number."""
    stretch = max(scale, 1.0)
    centre, reach, step = (output + 0.5) * scale, (2 if is_cubic else 1) * stretch, 1.0 / stretch
    first = max(int(centre - reach + 0.5), 0)
    count, total = min(int(centre + reach + 0.5), size) - first, 0.0
    for tap in range(count):
        out[tap] = _weight((first + tap - centre + 0.5) * step, is_cubic)
        total += out[tap]
    for tap in range(count):
        out[tap] /= total
    return first, count


@helper()
def _tensor_bits(size: int, resized: int, is_cubic: bool, weights: Rows) -> int:
    """Return torch's precision: the most with which every weight of the axis fits in an int16."""
    largest, bits = 0.0, 0
    for output in range(resized):
        for tap in range(_weigh(output, size, size / resized, is_cubic, weights)[1]):
            largest = max(largest, weights[tap])
    while bits < _PILLOW_BITS and int(0.5 + largest * (2 << bits)) < 1 << 15:
        bits += 1
    return bits


@helper()
def _most_taps(row: Rows, axis: int) -> int:
    scale = row[op.BOX + axis] / row[op.RESIZED + axis]
    return _WEIGHTS + 4 * math.ceil(max(scale, 1.0)) + 1


@helper()
def _find_taps(row: Rows, axis: int, weights: Rows, taps: Taps) -> int:
    """Fill the taps of an axis, counting from the start of its needed span. Returns their bits."""
    size, resized, kind = int(row[op.BOX + axis]), int(row[op.RESIZED + axis]), int(row[op.FILTER])
    start = geometry.span_needed(row, axis)[0] - int(row[op.BOX_AT + axis])
    is_cubic, scale = kind == op.BICUBIC or kind == op.TENSOR_BICUBIC, size / resized
    is_smooth = size != resized and (is_cubic or kind == op.BILINEAR or kind == op.TENSOR_BILINEAR)
    bits = _PILLOW_BITS
    if is_smooth and kind >= op.TENSOR_BILINEAR:
        bits = _tensor_bits(size, resized, is_cubic, weights)
    window_at, position = int(row[op.WINDOW_AT + axis]), 0.5 * scale
    for _ in range(window_at if kind == op.NEAREST else 0):
        position += scale  # Pillow adds up its steps, and so their rounding errors.
    for number in range(len(taps)):
        output, count, weights[0] = window_at + number, 1, 1.0
        if is_smooth:
            first, count = _weigh(output, size, scale, is_cubic, weights)
        elif size == resized:
            first = output
        elif kind == op.NEAREST:
            first, position = min(int(position), size - 1), position + scale
        else:
            centre = f32(output + (0.5 if kind == op.TENSOR_NEAREST_EXACT else 0.0))
            first = min(int(centre * (f32(size) / f32(resized))), size - 1)
        own = taps[len(taps) - 1 - number if row[op.FLIP + axis] else number]
        own[_FIRST], own[_COUNT] = first - start, count
        for tap in range(count):
            own[_WEIGHTS + tap] = int(weights[tap] * (1 << bits) + math.copysign(0.5, weights[tap]))
    return bits


@helper()
def _down(
    image: Image, at: int, stride: int, width: int, taps: Taps, bits: int, out: Image
) -> None:
    """Resize vertically the `width` columns whose first pixel is `image[at]`."""
    half = repeated(np.int32(1 << bits - 1))
    for y in range(len(taps)):
        top, count = at + taps[y, _FIRST] * stride, taps[y, _COUNT]
        for x in range(0, width, LANES):
            red = green = blue = half
            for tap in range(count):
                r, g, b = split(load(image, top + tap * stride + x))
                weight = taps[y, _WEIGHTS + tap]
                red, green, blue = red + r * weight, green + g * weight, blue + b * weight
            store(out, y * width + x, joined(red >> bits, green >> bits, blue >> bits))


@helper()
def _strip_size(width: int, new_width: int) -> int:
    return LANES * (3 * (width + LANES) + new_width + LANES)


@helper()
def _across(
    image: Image, at: int, stride: int, size: Any, taps: Taps, bits: int, strip: Image, out: Image
) -> None:
    """Resize horizontally the area of that `size` whose first pixel is `image[at]`."""
    (height, width), new_width, half = size, len(taps), repeated(np.int32(1 << bits - 1))
    results_at = 3 * LANES * (width + LANES)
    for y in range(0, height, LANES):
        rows = min(height - y, LANES)
        for x in range(0, width, LANES):
            columns = load_columns(image, at + y * stride + x, stride, rows - 1)
            for column in range(LANES):
                channels = split(columns[column])
                for channel in range(3):
                    store(strip, LANES * (3 * (x + column) + channel), channels[channel])
        for x in range(new_width):
            red = green = blue = half
            place = 3 * LANES * np.int64(taps[x, _FIRST])
            for tap in range(taps[x, _COUNT]):
                weight = taps[x, _WEIGHTS + tap]
                red += load(strip, place) * weight
                green += load(strip, place + LANES) * weight
                blue += load(strip, place + 2 * LANES) * weight
                place += 3 * LANES
            store(strip, results_at + LANES * x, joined(red >> bits, green >> bits, blue >> bits))
        # From the right, as the last block overruns into the start of the next row.
        for x in range((new_width - 1) // LANES * LANES, -1, -LANES):
            lines = load_columns(strip, results_at + LANES * x, np.int64(LANES), np.int64(LANES))
            for line in range(LANES):
                if line < rows:
                    store(out, (y + line) * new_width + x, lines[line])


@helper()
def _copy(image: Image, at: int, stride: int, size: Any, flips: Any, out: Image) -> None:
    """Copy an area as `_across` takes it, flipped on each axis for which `flips` is true."""
    height, width = size
    for y in range(height):
        start = at + (height - 1 - y if flips[0] else y) * stride
        source, target = image[start : start + width], out[y * width : (y + 1) * width]
        if flips[1]:
            for x in range(width):
                target[x] = source[np.uint64(width - 1 - x)]
        else:
            for x in range(width):
                target[x] = source[x]


@helper(allocates=True)
def resample(image: Image, place: Any, row: Rows, between: Image, out: Image) -> None:
    """Run a `RESAMPLE` on the part of its source, at top, left, height and width, in `image`."""
    (top, bottom), (left, right) = geometry.span_needed(row, 0), geometry.span_needed(row, 1)
    at, stride = (top - place[0]) * place[3] + left - place[1], place[3]
    size, (height, width) = (bottom - top, right - left), size_of(row)
    is_inside = place[0] <= top < bottom <= place[0] + place[2]
    is_inside &= place[1] <= left < right <= place[1] + place[3]
    if not (is_inside and place[2] * place[3] <= len(image)):
        raise IndexError("the view does not fit the image")
    if not (geometry.is_resized(row, 0) or geometry.is_resized(row, 1)):
        _copy(image, at, stride, size, (row[op.FLIP] > 0, row[op.FLIP + 1] > 0), out)
        return
    if at + (size[0] - 1) * stride + size[1] + LANES > len(image):  # There is no room to overrun.
        roomy = np.empty(size[0] * size[1] + LANES, np.int32)
        _copy(image, at, stride, size, (np.bool_(0), np.bool_(0)), roomy)
        image, at, stride = roomy, 0, size[1]
    rows, columns = _most_taps(row, 0), _most_taps(row, 1)
    weights, strip = np.empty(max(rows, columns)), np.empty(_strip_size(size[1], width), np.int32)
    vertical, horizontal = np.empty((height, rows), np.int32), np.empty((width, columns), np.int32)
    start: Any = np.int64(0)  # Numba would compile a helper again for each literal.
    bits = _find_taps(row, start, weights, vertical)
    bits_across = _find_taps(row, start + 1, weights, horizontal)
    if row[op.IS_VERTICAL_FIRST]:
        _down(image, at, stride, size[1], vertical, bits, between)
        _across(between, start, size[1], (height, size[1]), horizontal, bits_across, strip, out)
    else:
        _across(image, at, stride, size, horizontal, bits_across, strip, between)
        _down(between, start, width, width, vertical, bits, out)
