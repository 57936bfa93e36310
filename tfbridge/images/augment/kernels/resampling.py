"""Cropping, resizing and flipping, with the integer arithmetic of Pillow and of torch's uint8 path.

A resize has a pass for each axis. An output pixel is a weighted sum of a run of source pixels, its
taps. Weights are fixed-point numbers, and their precision is the number of bits after the point.

Both passes multiply vectors of eight pixels by one weight. In the vertical pass, those are
neighbours in a row. In the horizontal pass, they are the same column of eight rows, so each strip
of eight rows is transposed, resized, and transposed back.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from tfbridge.backends.numba.jit import helper, helpers_in
from tfbridge.backends.numba.primitives.shuffles import load_columns
from tfbridge.backends.numba.primitives.vectors import LANES, broadcast, load, store
from tfbridge.images.augment.drawing import geometry
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels.channels import Image, join, result_size, split

# A row for each output of an axis: its first source, its number of sources, and their weights.
Taps = NDArray[np.int32]
_FIRST, _COUNT, _WEIGHTS = range(3)
_PILLOW_PRECISION = 22
_INT16_LIMIT = 1 << 15

helpers_in(geometry)


@helper(inline=True)
def _sinc(x: float) -> float:
    return math.sin(x * math.pi) / (x * math.pi) if x else 1.0


@helper(inline=True)
def _filter_weight(distance: float, support: int) -> float:
    """Evaluate the filter with this support: the triangle, the cubic with a = -0.5, or Lanczos."""
    x = abs(distance)
    if support == 1:
        return max(1.0 - x, 0.0)
    if support == 3:
        return _sinc(x) * _sinc(x / 3) if x < 3.0 else 0.0
    if x < 1.0:
        return (1.5 * x - 2.5) * x * x + 1
    if x < 2.0:
        return (((x - 5) * x + 8) * x - 4) * -0.5
    return 0.0


@helper()
def _fill_weights(
    output: int, size: int, scale: float, support: int, weights: Rows
) -> tuple[int, int]:
    """Write one output's weights as floats. Return its first source and its number of sources."""
    filter_scale = max(scale, 1.0)  # Shrinking widens the filter.
    centre = (output + 0.5) * scale
    radius = support * filter_scale
    step = 1.0 / filter_scale
    first = max(int(centre - radius + 0.5), 0)
    count = min(int(centre + radius + 0.5), size) - first
    total = 0.0
    for tap in range(count):
        weights[tap] = _filter_weight((first + tap - centre + 0.5) * step, support)
        total += weights[tap]
    for tap in range(count):
        weights[tap] /= total
    return first, count


@helper()
def _tensor_precision(size: int, new_size: int, support: int, weights: Rows) -> int:
    """Return torch's precision: the most with which every weight of the axis fits in an int16."""
    largest = 0.0
    for output in range(new_size):
        _, count = _fill_weights(output, size, size / new_size, support, weights)
        for tap in range(count):
            largest = max(largest, weights[tap])
    precision = 0
    while precision < _PILLOW_PRECISION and int(0.5 + largest * (2 << precision)) < _INT16_LIMIT:
        precision += 1
    return precision


@helper()
def _tap_columns(row: Rows, axis: int) -> int:
    """Return how many columns the `Taps` of an axis may need."""
    scale = row[op.BOX + axis] / row[op.RESIZED + axis]
    support = geometry.filter_support(int(row[op.FILTER]))
    return _WEIGHTS + 2 * support * math.ceil(max(scale, 1.0)) + 1


@helper()
def _fill_taps(row: Rows, axis: int, weights: Rows, taps: Taps) -> int:
    """Write the taps of an axis, and return their precision. `weights` is scratch memory.

    Sources count from the start of the span that is needed. A flip reverses the outputs.
    """
    size = int(row[op.BOX + axis])
    new_size = int(row[op.RESIZED + axis])
    kind = int(row[op.FILTER])
    span_start = geometry.span_needed(row, axis)[0] - int(row[op.BOX_START + axis])
    scale = size / new_size
    support = geometry.filter_support(kind)
    is_linear = kind == op.BILINEAR or kind == op.TENSOR_BILINEAR
    interpolates = size != new_size and (support > 1 or is_linear)
    precision = _PILLOW_PRECISION
    if interpolates and kind >= op.TENSOR_BILINEAR:
        precision = _tensor_precision(size, new_size, support, weights)
    window_start = int(row[op.WINDOW_START + axis])
    position = 0.5 * scale
    if kind == op.NEAREST:
        for _ in range(window_start):
            position += scale  # Pillow adds up its steps, and so their rounding errors.

    for i in range(len(taps)):
        output = window_start + i
        count = 1
        weights[0] = 1.0
        if interpolates:
            first, count = _fill_weights(output, size, scale, support, weights)
        elif size == new_size:
            first = output
        elif kind == op.NEAREST:
            first = min(int(position), size - 1)
            position += scale
        else:
            offset = 0.5 if kind == op.TENSOR_NEAREST_EXACT else 0.0
            first = min(int(f32(output + offset) * (f32(size) / f32(new_size))), size - 1)
        output_taps = taps[len(taps) - 1 - i if row[op.FLIP + axis] else i]
        output_taps[_FIRST] = first - span_start
        output_taps[_COUNT] = count
        for tap in range(count):
            scaled = weights[tap] * (1 << precision)
            output_taps[_WEIGHTS + tap] = int(scaled + math.copysign(0.5, weights[tap]))
    return precision


@helper()
def _resize_vertically(
    image: Image, start: int, stride: int, width: int, taps: Taps, precision: int, out: Image
) -> None:
    """Resize the `width` columns whose first pixel is `image[start]`."""
    half = broadcast(np.int32(1 << (precision - 1)))
    for y in range(len(taps)):
        first_row = start + taps[y, _FIRST] * stride
        count = taps[y, _COUNT]
        for x in range(0, width, LANES):
            red_sum = green_sum = blue_sum = half
            for tap in range(count):
                red, green, blue = split(load(image, first_row + tap * stride + x))
                weight = taps[y, _WEIGHTS + tap]
                red_sum += red * weight
                green_sum += green * weight
                blue_sum += blue * weight
            pixels = join(red_sum >> precision, green_sum >> precision, blue_sum >> precision)
            store(out, y * width + x, pixels)


@helper()
def _strip_size(width: int, new_width: int) -> int:
    """Return the room for three vectors for each source column, and one for each result column."""
    return LANES * (3 * (width + LANES) + new_width + LANES)


@helper()
def _resize_horizontally(
    image: Image,
    start: int,
    stride: int,
    size: tuple[int, int],
    taps: Taps,
    precision: int,
    strip: Image,
    out: Image,
) -> None:
    """Resize the area of this size whose first pixel is `image[start]`. `strip` is scratch."""
    height, width = size
    new_width = len(taps)
    half = broadcast(np.int32(1 << (precision - 1)))
    results_start = 3 * LANES * (width + LANES)
    for y in range(0, height, LANES):
        num_rows = min(height - y, LANES)
        # Transpose the rows, into a vector for each channel of each column.
        for x in range(0, width, LANES):
            columns = load_columns(image, start + y * stride + x, stride, num_rows - 1)
            for column in range(LANES):
                channels = split(columns[column])
                for channel in range(3):
                    store(strip, LANES * (3 * (x + column) + channel), channels[channel])

        for x in range(new_width):
            red_sum = green_sum = blue_sum = half
            source = 3 * LANES * np.int64(taps[x, _FIRST])
            for tap in range(taps[x, _COUNT]):
                weight = taps[x, _WEIGHTS + tap]
                red_sum += load(strip, source) * weight
                green_sum += load(strip, source + LANES) * weight
                blue_sum += load(strip, source + 2 * LANES) * weight
                source += 3 * LANES
            pixels = join(red_sum >> precision, green_sum >> precision, blue_sum >> precision)
            store(strip, results_start + LANES * x, pixels)

        # Transpose back from the right, as the last block overruns into the start of the next row.
        for x in range((new_width - 1) // LANES * LANES, -1, -LANES):
            lines = load_columns(strip, results_start + LANES * x, np.int64(LANES), np.int64(LANES))
            for line in range(LANES):
                if line < num_rows:
                    store(out, (y + line) * new_width + x, lines[line])


@helper()
def _copy_area(
    image: Image,
    start: int,
    stride: int,
    size: tuple[int, int],
    flips: tuple[bool | np.bool_, bool | np.bool_],
    out: Image,
) -> None:
    """Copy the area of this size whose first pixel is `image[start]`, and flip it as asked."""
    height, width = size
    flip_vertically, flip_horizontally = flips
    for y in range(height):
        source_y = height - 1 - y if flip_vertically else y
        row_start = start + source_y * stride
        source = image[row_start : row_start + width]
        target = out[y * width : (y + 1) * width]
        if flip_horizontally:
            for x in range(width):
                target[x] = source[np.uint64(width - 1 - x)]
        else:
            for x in range(width):
                target[x] = source[x]


@helper(allocates=True)
def resample(
    image: Image, region: tuple[int, int, int, int], row: Rows, between_passes: Image, out: Image
) -> None:
    """Run a `RESAMPLE`.

    `image` need not be its whole source. `region` has the top, left, height and width of the part
    that it is. `between_passes` is scratch memory.
    """
    region_top, region_left, region_height, region_width = region
    top, bottom = geometry.span_needed(row, 0)
    left, right = geometry.span_needed(row, 1)
    start = (top - region_top) * region_width + left - region_left
    stride = region_width
    area_height = bottom - top
    area_width = right - left
    area_size = (area_height, area_width)
    height, width = result_size(row)
    is_inside = region_top <= top < bottom <= region_top + region_height
    is_inside &= region_left <= left < right <= region_left + region_width
    if not (is_inside and region_height * region_width <= len(image)):
        raise IndexError("the view does not fit the image")
    if not (geometry.is_resized(row, 0) or geometry.is_resized(row, 1)):
        flips = (row[op.FLIP] > 0, row[op.FLIP + 1] > 0)
        _copy_area(image, start, stride, area_size, flips, out)
        return

    area_end = start + (area_height - 1) * stride + area_width
    if area_end + LANES > len(image):  # There is no room to overrun.
        padded = np.empty(area_height * area_width + LANES, np.int32)
        _copy_area(image, start, stride, area_size, (np.bool_(0), np.bool_(0)), padded)
        image = padded
        start = 0
        stride = area_width

    y_tap_columns = _tap_columns(row, 0)
    x_tap_columns = _tap_columns(row, 1)
    weights = np.empty(max(y_tap_columns, x_tap_columns))
    strip = np.empty(_strip_size(area_width, width), np.int32)
    y_taps = np.empty((height, y_tap_columns), np.int32)
    x_taps = np.empty((width, x_tap_columns), np.int32)
    zero: Any = np.int64(0)  # Numba would compile a helper again for each literal.
    y_precision = _fill_taps(row, zero, weights, y_taps)
    x_precision = _fill_taps(row, zero + 1, weights, x_taps)
    if row[op.IS_VERTICAL_FIRST]:
        _resize_vertically(image, start, stride, area_width, y_taps, y_precision, between_passes)
        _resize_horizontally(
            between_passes, zero, area_width, (height, area_width), x_taps, x_precision, strip, out
        )
    else:
        _resize_horizontally(
            image, start, stride, area_size, x_taps, x_precision, strip, between_passes
        )
        _resize_vertically(between_passes, zero, width, width, y_taps, y_precision, out)
