"""The operations that move or replace pixels: padding, covering, and affine warps.

A warp takes the pixel at x and y from xx * x + xy * y + x0 and yx * x + yy * y + y0 in the source.
Indexes are cast to uint64 in inner loops, so that Numba does not test them for being negative.
"""

# Vector arithmetic exists only under Numba, so mypy cannot tell the types of its results.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import math

import numpy as np
from numpy import float32 as f32
from numpy import float64 as f64

from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.vectors import Vector, bytes_of, cast, word_of
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels.channels import Image, clamp, padding_source, result_size

# Pillow finds nearest pixels in 16.16 fixed point while that is enough.
_FIXED_ONE = 65536.0
_MAX_FIXED = 32768.0
_NEGLIGIBLE_SHIFT = 1e-9


def pad(image: Image, row: Rows, out: Image) -> bool:
    """Surround the image with a colour, or with copies of its own pixels."""
    height, width = result_size(row)
    mode = int(row[op.PAD_MODE])
    colour = int(row[op.COLOUR])
    top = int(row[op.RECT_START])
    left = int(row[op.RECT_START + 1])
    source_height = int(row[op.RECT_SIZE])
    source_width = int(row[op.RECT_SIZE + 1])
    source_columns = np.empty(width, np.int64)  # Negative where the colour goes.
    for x in range(width):
        if mode == op.CONSTANT and not 0 <= x - left < source_width:
            source_columns[x] = -1
        else:
            source_columns[x] = padding_source(x - left, source_width, mode)
    for y in range(height):
        is_colour_row = mode == op.CONSTANT and not 0 <= y - top < source_height
        row_start = padding_source(y - top, source_height, mode) * source_width
        for x in range(width):
            if is_colour_row or source_columns[x] < 0:
                pixel = colour
            else:
                pixel = image[row_start + source_columns[x]]
            out[y * width + x] = pixel
    return True


def cover(image: Image, row: Rows, out: Image) -> bool:
    """Fill a rectangle with one colour."""
    height, width = result_size(row)
    top = int(row[op.RECT_START])
    left = int(row[op.RECT_START + 1])
    for i in range(height * width):
        out[i] = image[i]
    for y in range(top, top + int(row[op.RECT_SIZE])):
        for x in range(left, left + int(row[op.RECT_SIZE + 1])):
            out[y * width + x] = int(row[op.COLOUR])
    return True


@helper(inline=True)
def _matrix(row: Rows) -> tuple[float, float, float, float, float, float]:
    """Return a warp's xx, xy, x0, yx, yy and y0."""
    terms = row[op.MATRIX :]
    return terms[0], terms[1], terms[2], terms[3], terms[4], terms[5]


@helper(inline=True)
def _round_to_fixed(value: float) -> float:
    return math.floor(value * _FIXED_ONE + 0.5) / _FIXED_ONE


@helper()
def _warp_nearest(image: Image, row: Rows, out: Image) -> None:
    """Warp to the nearest pixel, adding up steps as Pillow does."""
    height, width = result_size(row)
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
            is_inside = 0 <= source_x < width and 0 <= source_y < height
            source = np.uint64(int(source_y) * width + int(source_x))
            out[np.uint64(y * width + x)] = image[source] if is_inside else colour
            source_x += xx
            source_y += yx
        x0 += xy
        y0 += yy


@helper(inline=True)
def _load_pixel(image: Image, row_start: int, x: int, width: int) -> Vector:
    """Return a pixel's channels as float64, with the border repeated."""
    return cast(bytes_of(image[np.uint64(row_start + min(max(x, 0), width - 1))]), f64)


@helper(inline=True)
def _cubic(before: Vector, first: Vector, second: Vector, after: Vector, fraction: float) -> Vector:
    """Interpolate from `first` to `second` with Pillow's cubic for warps. Resizing has another."""
    square_term = (before - first) * 2 + second - after
    cube_term = first - before - second + after
    return first + (second - before + (square_term + cube_term * fraction) * fraction) * fraction


@helper(inline=True)
def _sample_row(
    image: Image, size: tuple[int, int], y: int, x: int, fraction: float, is_cubic: bool
) -> Vector:
    """Return the channels at `x + fraction` in row `y`, with the border repeated."""
    height, width = size
    row_start = min(max(y, 0), height - 1) * width
    first = _load_pixel(image, row_start, x, width)
    if fraction == 0:  # Shears and shifts fall between pixels on one axis only.
        return first
    second = _load_pixel(image, row_start, x + 1, width)
    if not is_cubic:
        return first + (second - first) * fraction
    before = _load_pixel(image, row_start, x - 1, width)
    after = _load_pixel(image, row_start, x + 2, width)
    return _cubic(before, first, second, after, fraction)


def warp(image: Image, row: Rows, out: Image) -> bool:
    """Warp as Pillow does: in float64, truncated, with a hard edge to the colour outside."""
    if row[op.FILTER] == op.NEAREST:
        _warp_nearest(image, row, out)
        return True
    size = result_size(row)
    height, width = size
    xx, xy, x0, yx, yy, y0 = _matrix(row)
    is_cubic = row[op.FILTER] == op.BICUBIC
    for y in range(height):
        for x in range(width):
            source_x = xx * (x + 0.5) + xy * (y + 0.5) + x0
            source_y = yx * (x + 0.5) + yy * (y + 0.5) + y0
            if not (0 <= source_x < width and 0 <= source_y < height):
                out[np.uint64(y * width + x)] = int(row[op.COLOUR])
                continue
            floor_x = np.floor(source_x - 0.5)
            floor_y = np.floor(source_y - 0.5)
            left = int(floor_x)
            top = int(floor_y)
            x_fraction = source_x - 0.5 - floor_x
            y_fraction = source_y - 0.5 - floor_y
            value = _sample_row(image, size, top, left, x_fraction, is_cubic)
            if y_fraction != 0:
                below = _sample_row(image, size, top + 1, left, x_fraction, is_cubic)
                if is_cubic:
                    before = _sample_row(image, size, top - 1, left, x_fraction, is_cubic)
                    after = _sample_row(image, size, top + 2, left, x_fraction, is_cubic)
                    value = _cubic(before, value, below, after, y_fraction)
                else:
                    value = value + (below - value) * y_fraction
            out[np.uint64(y * width + x)] = word_of(clamp(cast(value, np.int32)))
    return True


@helper(inline=True)
def _grid_coordinate(x: f32, y: f32, terms: tuple[float, float, float], side: int) -> f32:
    """Return a source coordinate as torch finds it: in float32 from -1 to 1, with fused sums."""
    half = f32(0.5 * side)
    x_factor = f32(terms[0]) / half
    y_factor = f32(terms[1]) / half
    shift = f32(terms[2]) / half
    normalized = f32(f64(x * x_factor) + f64(y) * f64(y_factor)) + shift
    return f32(f64(normalized + f32(1)) * f64(half) - 0.5)


def tensor_warp(image: Image, row: Rows, out: Image) -> bool:
    """Warp as torchvision does with tensors: rounded, with a soft edge."""
    height, width = result_size(row)
    xx, xy, x0, yx, yy, y0 = _matrix(row)
    # torchvision measures from the centre of the image.
    x0 = (xx - 1) * width / 2 + xy * height / 2 + x0
    y0 = yx * width / 2 + (yy - 1) * height / 2 + y0
    if abs(x0) < _NEGLIGIBLE_SHIFT:
        x0 = 0.0
    if abs(y0) < _NEGLIGIBLE_SHIFT:
        y0 = 0.0
    has_colour = row[op.COLOUR] != op.NO_COLOUR
    colour = cast(bytes_of(np.int32(row[op.COLOUR] if has_colour else 0)), f32)
    for y in range(height):
        for x in range(width):
            centred_x = f32(x + 0.5 - width / 2)
            centred_y = f32(y + 0.5 - height / 2)
            source_x = _grid_coordinate(centred_x, centred_y, (xx, xy, x0), width)
            source_y = _grid_coordinate(centred_x, centred_y, (yx, yy, y0), height)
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
