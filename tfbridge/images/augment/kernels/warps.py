"""Affine warps, in Pillow's arithmetic and in that of torchvision's tensors.

A warp takes the pixel at x and y from xx * x + xy * y + x0 and yx * x + yy * y + y0 in the source.
Indexes are cast to uint64 in inner loops, so that Numba does not test them for being negative.
"""

# Vector arithmetic exists only under Numba, so mypy cannot tell the types of its results.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy import float64 as f64
from numpy.typing import NDArray

from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.bits import count_ones, trailing_zeros
from tfbridge.backends.numba.primitives.shuffles import load_pairs
from tfbridge.backends.numba.primitives.vectors import (
    LANES,
    Vector,
    bits_of,
    broadcast,
    bytes_of,
    cast,
    floor,
    load,
    maximum,
    minimum,
    store,
    word_of,
)
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.matrices import Matrix, load_centred
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels.channels import (
    Channels,
    Image,
    clamp,
    join,
    result_size,
    split,
)

Four = tuple[Vector, Vector, Vector, Vector]  # The neighbours that a cubic needs along an axis.

# Pillow finds nearest pixels in 16.16 fixed point while that is enough.
_FIXED_ONE = 65536.0
_MAX_FIXED = 32768.0
_BORDER = 2  # How far outside the image a cubic reaches.
_MAX_OFFSET = (1 << 31) - 1
_CENTRES = np.arange(LANES) + 0.5


class _Line(NamedTuple):
    """Scratch memory for the pixels of one line of the result."""

    corners: NDArray[np.uint32]  # Where each one's 4 x 4 neighbours start in the bordered image.
    across: Rows  # The fractions by which it lies past the second column and the second row.
    down: Rows
    levels: Rows  # For each vector of pixels, each row of neighbours and each channel, a vector.


@helper(inline=True)
def _matrix(row: Rows) -> Matrix:
    """Return a warp's xx, xy, x0, yx, yy and y0."""
    terms = row[op.MATRIX :]
    return terms[0], terms[1], terms[2], terms[3], terms[4], terms[5]


@helper(inline=True)
def _source_size(row: Rows) -> tuple[int, int]:
    return int(row[op.SOURCE]), int(row[op.SOURCE + 1])


@helper(inline=True)
def _round_to_fixed(value: float) -> float:
    return math.floor(value * _FIXED_ONE + 0.5) / _FIXED_ONE


@helper()
def _warp_nearest(image: Image, row: Rows, out: Image) -> None:
    """Warp to the nearest pixel, adding up steps as Pillow does."""
    height, width = result_size(row)
    source_height, source_width = _source_size(row)
    xx, xy, x0, yx, yy, y0 = _matrix(row)
    colour = int(row[op.COLOUR])
    is_fixed_point = xy != 0 or yx != 0
    for y in 0, height:
        for x in 0, width:
            farthest = max(abs(xx * x + xy * y + x0), abs(yx * x + yy * y + y0))
            is_fixed_point &= farthest < _MAX_FIXED
    # Start from the centre of the first pixel.
    x0 = x0 + xx * 0.5 + xy * 0.5
    y0 = y0 + yx * 0.5 + yy * 0.5
    if is_fixed_point:
        xx = _round_to_fixed(xx)
        xy = _round_to_fixed(xy)
        x0 = _round_to_fixed(x0)
        yx = _round_to_fixed(yx)
        yy = _round_to_fixed(yy)
        y0 = _round_to_fixed(y0)
    for y in range(height):
        source_x = x0
        source_y = y0
        for x in range(width):
            is_inside = 0 <= source_x < source_width and 0 <= source_y < source_height
            source = np.uint64(int(source_y) * source_width + int(source_x))
            out[np.uint64(y * width + x)] = image[source] if is_inside else colour
            source_x += xx
            source_y += yx
        x0 += xy
        y0 += yy


@helper()
def _add_border(image: Image, height: int, width: int, out: Image) -> None:
    """Copy the image, with its edges repeated `_BORDER` times."""
    stride = width + 2 * _BORDER
    for y in range(height + 2 * _BORDER):
        source = image[min(max(y - _BORDER, 0), height - 1) * width :]
        target = out[y * stride :]
        inside = target[_BORDER:]
        for x in range(width):
            inside[x] = source[x]
        for x in range(_BORDER):
            target[x] = source[0]
            inside[width + x] = source[width - 1]


@helper(inline=True)
def _interpolate(levels: Four, fraction: Vector, is_cubic: bool) -> Vector:
    """Interpolate from the second level to the third. Pillow's cubic for resizing is another.

    Levels may be integers, whose sums are exact in any type, and cheaper in their own.
    """
    before, first, second, after = levels
    if not is_cubic:
        return cast(first, f64) + cast(second - first, f64) * fraction
    square_term = cast((before - first) * 2 + second - after, f64)
    cube_term = cast(first - before - second + after, f64)
    slope = cast(second - before, f64) + (square_term + cube_term * fraction) * fraction
    return cast(first, f64) + slope * fraction


@helper(inline=True)
def _interpolate_channels(
    neighbours: tuple[Channels, Channels, Channels, Channels], fraction: Vector, is_cubic: bool
) -> Channels:
    before, first, second, after = neighbours
    return (
        _interpolate((before[0], first[0], second[0], after[0]), fraction, is_cubic),
        _interpolate((before[1], first[1], second[1], after[1]), fraction, is_cubic),
        _interpolate((before[2], first[2], second[2], after[2]), fraction, is_cubic),
    )


@helper(inline=True)
def _sources(matrix: Matrix, y: int, x: int) -> tuple[Vector, Vector]:
    """Return the source coordinates of the centres of the pixels from `x` on."""
    xx, xy, x0, yx, yy, y0 = matrix
    centres = load(_CENTRES, np.int64(0)) + x
    return centres * xx + xy * (y + 0.5) + x0, centres * yx + yy * (y + 0.5) + y0


@helper(inline=True)
def _lanes_inside(matrix: Matrix, row: Rows, y: int, x: int) -> int:
    """Return a bit for each pixel from `x` on that the line has, and whose source is inside."""
    height, width = _source_size(row)
    source_x, source_y = _sources(matrix, y, x)
    is_inside = (source_x >= 0) & (source_x < width) & (source_y >= 0) & (source_y < height)
    return bits_of(is_inside) & ((1 << min(int(row[op.WIDTH]) - x, LANES)) - 1)


@helper()
def _span_inside(matrix: Matrix, row: Rows, y: int) -> tuple[int, int]:
    """Return the start and the end of the pixels of a line whose sources are inside the image."""
    _, width = result_size(row)
    left = 0
    while not _lanes_inside(matrix, row, y, left):
        left += LANES
        if left >= width:
            return 0, 0
    right = (width - 1) // LANES * LANES
    while not _lanes_inside(matrix, row, y, right):
        right -= LANES
    start = left + trailing_zeros(_lanes_inside(matrix, row, y, left))
    last_lanes = _lanes_inside(matrix, row, y, right)  # Those that are inside are neighbours.
    return start, right + trailing_zeros(last_lanes) + count_ones(last_lanes)


@helper()
def _find_neighbours(
    matrix: Matrix, size: tuple[int, int], y: int, span: tuple[int, int], line: _Line
) -> tuple[bool, bool]:
    """Fill the corners and fractions for a span of a line. `size` is that of the source.

    Return whether any pixel falls between source pixels across, and down. Shears and shifts do on
    one axis only.
    """
    height, width = size
    stride = width + 2 * _BORDER
    start, end = span
    any_across = any_down = broadcast(0.0)
    for x in range(start, end, LANES):
        source_x, source_y = _sources(matrix, y, x)
        source_x = source_x - 0.5
        source_y = source_y - 0.5
        left = floor(source_x)
        top = floor(source_y)
        # The neighbours start one pixel up and left, which the border turns into one further.
        corners = top * stride + left + (stride + 1)
        # Lanes past the span's end may be anywhere.
        corners = minimum(maximum(corners, 0), height * stride + width)
        store(line.corners, x, cast(corners, np.int32))
        store(line.across, x, source_x - left)
        store(line.down, x, source_y - top)
        any_across = maximum(source_x - left, any_across)
        any_down = maximum(source_y - top, any_down)
    return bits_of(any_across > 0) != 0, bits_of(any_down > 0) != 0


@helper(inline=True)
def _sample_across(image: Image, start: int, line: _Line, x: int, is_cubic: bool) -> Channels:
    """Interpolate along the four pixels from `start` plus each lane's corner."""
    before, first = load_pairs(image, start, line.corners, x)
    second, after = load_pairs(image, start + 2, line.corners, x)
    neighbours = split(before), split(first), split(second), split(after)
    return _interpolate_channels(neighbours, load(line.across, x), is_cubic)


@helper(inline=True)
def _sample_down(image: Image, stride: int, line: _Line, x: int, is_cubic: bool) -> Channels:
    """Interpolate down the four pixels to the right of each lane's corner."""
    neighbours = (
        split(load_pairs(image, np.int64(0), line.corners, x)[1]),
        split(load_pairs(image, stride, line.corners, x)[1]),
        split(load_pairs(image, 2 * stride, line.corners, x)[1]),
        split(load_pairs(image, 3 * stride, line.corners, x)[1]),
    )
    return _interpolate_channels(neighbours, load(line.down, x), is_cubic)


@helper(inline=True)
def _truncate(levels: Channels) -> Vector:
    red, green, blue = levels
    return join(cast(red, np.int32), cast(green, np.int32), cast(blue, np.int32))


@helper(inline=True)
def _load_levels(line: _Line, x: int, neighbour: int) -> Channels:
    start = 3 * (4 * x + neighbour * LANES)
    levels = line.levels
    return load(levels, start), load(levels, start + LANES), load(levels, start + 2 * LANES)


@helper(inline=True)
def _sample_both_ways(
    image: Image, stride: int, line: _Line, span: tuple[int, int], is_cubic: bool, out: Image
) -> None:
    """Interpolate across each row of neighbours, and then down. Short loops overlap their turns."""
    start, end = span
    for neighbour in range(4) if is_cubic else range(1, 3):
        for x in range(start, end, LANES):
            levels = _sample_across(image, neighbour * stride, line, x, is_cubic)
            for channel in range(3):
                position = 3 * (4 * x + neighbour * LANES) + channel * LANES
                store(line.levels, position, levels[channel])
    for x in range(start, end, LANES):
        rows = (
            _load_levels(line, x, 0),
            _load_levels(line, x, 1),
            _load_levels(line, x, 2),
            _load_levels(line, x, 3),
        )
        store(out, x, _truncate(_interpolate_channels(rows, load(line.down, x), is_cubic)))


@helper(inline=True)
def _warp_lines(bordered: Image, row: Rows, is_cubic: bool, line: _Line, out: Image) -> None:
    """Warp an image from `_add_border`."""
    height, width = result_size(row)
    source_size = _source_size(row)
    matrix = _matrix(row)
    stride = source_size[1] + 2 * _BORDER
    for y in range(height):
        start, end = _span_inside(matrix, row, y)
        is_across, is_down = _find_neighbours(matrix, source_size, y, (start, end), line)
        pixels = out[y * width :]
        if is_across and is_down:
            _sample_both_ways(bordered, stride, line, (start, end), is_cubic, pixels)
        elif is_down:
            for x in range(start, end, LANES):
                store(pixels, x, _truncate(_sample_down(bordered, stride, line, x, is_cubic)))
        else:
            for x in range(start, end, LANES):
                store(pixels, x, _truncate(_sample_across(bordered, stride, line, x, is_cubic)))
        pixels[:start] = int(row[op.COLOUR])
        pixels[end:width] = int(row[op.COLOUR])


def warp(image: Image, row: Rows, out: Image) -> bool:
    """Warp as Pillow does: in float64, truncated, with a hard edge to the colour outside."""
    if row[op.FILTER] == op.NEAREST:
        _warp_nearest(image, row, out)
        return True
    height, width = _source_size(row)
    bordered_size = (height + 2 * _BORDER) * (width + 2 * _BORDER)
    if bordered_size > _MAX_OFFSET:
        return False
    bordered = np.empty(bordered_size, np.int32)
    _add_border(image, height, width, bordered)
    size = int(row[op.WIDTH]) + LANES  # Vectors overrun a line's end.
    line = _Line(np.zeros(size, np.uint32), np.zeros(size), np.zeros(size), np.zeros(12 * size))
    if row[op.FILTER] == op.BICUBIC:  # Two calls, so that each is compiled for its filter.
        _warp_lines(bordered, row, True, line, out)
    else:
        _warp_lines(bordered, row, False, line, out)
    return True


@helper(inline=True)
def _grid_coordinate(
    x: f32, y: f32, terms: tuple[float, float, float], side: int, is_fused: bool
) -> f32:
    """Return a source coordinate as torch finds it: in float32, from -1 to 1."""
    half = f32(0.5 * side)
    x_factor = f32(terms[0]) / half
    y_factor = f32(terms[1]) / half
    shift = f32(terms[2]) / half
    y_term = f64(y) * f64(y_factor) if is_fused else f64(y * y_factor)
    normalized = f32(f64(x * x_factor) + y_term) + shift
    return f32(f64(normalized + f32(1)) * f64(half) - 0.5)


def tensor_warp(image: Image, row: Rows, out: Image) -> bool:
    """Warp as torchvision does with tensors: rounded, with a soft edge."""
    height, width = result_size(row)
    xx, xy, x0, yx, yy, y0 = load_centred(row)
    is_fused = row[op.IS_FUSED] > 0
    has_colour = row[op.COLOUR] != op.NO_COLOUR
    colour = cast(bytes_of(np.int32(row[op.COLOUR] if has_colour else 0)), f32)
    for y in range(height):
        for x in range(width):
            centred_x = f32(x + 0.5 - width / 2)
            centred_y = f32(y + 0.5 - height / 2)
            source_x = _grid_coordinate(centred_x, centred_y, (xx, xy, x0), width, is_fused)
            source_y = _grid_coordinate(centred_x, centred_y, (yx, yy, y0), height, is_fused)
            if row[op.FILTER] == op.NEAREST:
                source_x = np.rint(source_x)
                source_y = np.rint(source_y)
            left = math.floor(source_x)
            top = math.floor(source_y)
            value = colour * 0  # A vector of zeros.
            coverage = f32(0)  # The weight of the neighbours that are inside the image.
            for near_y in range(max(top, 0), min(top + 2, height)):
                for near_x in range(max(left, 0), min(left + 2, width)):
                    weight = f32((1 - abs(source_x - near_x)) * (1 - abs(source_y - near_y)))
                    value += cast(bytes_of(image[near_y * width + near_x]), f32) * weight
                    coverage += weight
            if has_colour:
                value = (value - colour) * coverage + colour
            out[y * width + x] = word_of(clamp(cast(value + 0.5, np.int32)))
    return True
