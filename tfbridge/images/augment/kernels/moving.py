"""The operations that move pixels about: padding, covering, and affine warps."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy import float64 as f64

from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.vectors import bytes_of, cast, word_of
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels.channels import Image, clamped, mirrored, size_of

_MAX_FIXED = 32768.0  # Pillow finds nearest pixels in 16.16 fixed point while that is enough.


def pad(image: Image, row: Rows, out: Image) -> bool:
    (height, width), mode, colour = size_of(row), int(row[op.PAD_MODE]), int(row[op.COLOUR])
    top, left = int(row[op.INSET_AT]), int(row[op.INSET_AT + 1])
    rows, columns = int(row[op.INSET]), int(row[op.INSET + 1])
    sources = np.empty(width, np.int64)
    for x in range(width):
        is_colour = mode == op.CONSTANT and not 0 <= x - left < columns
        sources[x] = -1 if is_colour else mirrored(x - left, columns, mode)
    for y in range(height):
        is_colour = mode == op.CONSTANT and not 0 <= y - top < rows
        start = mirrored(y - top, rows, mode) * columns
        for x in range(width):
            out[y * width + x] = (
                colour if is_colour or sources[x] < 0 else image[start + sources[x]]
            )
    return True


def cover(image: Image, row: Rows, out: Image) -> bool:
    (height, width), top, left = size_of(row), int(row[op.INSET_AT]), int(row[op.INSET_AT + 1])
    for at in range(height * width):
        out[at] = image[at]
    for y in range(top, top + int(row[op.INSET])):
        for x in range(left, left + int(row[op.INSET + 1])):
            out[y * width + x] = int(row[op.COLOUR])
    return True


@helper(inline=True)
def _matrix(row: Rows) -> tuple[float, float, float, float, float, float]:
    own = row[op.MATRIX :]
    return own[0], own[1], own[2], own[3], own[4], own[5]


@helper(inline=True)
def _fixed(value: float) -> float:
    return math.floor(value * 65536.0 + 0.5) / 65536.0


@helper()
def _warp_nearest(image: Image, row: Rows, out: Image) -> None:
    (height, width), (a, b, c, d, e, f), colour = size_of(row), _matrix(row), int(row[op.COLOUR])
    is_fixed = b != 0 or d != 0
    for y in 0, height:
        for x in 0, width:
            is_fixed &= max(abs(a * x + b * y + c), abs(d * x + e * y + f)) < _MAX_FIXED
    c, f = c + a * 0.5 + b * 0.5, f + d * 0.5 + e * 0.5
    if is_fixed:
        a, b, c, d, e, f = _fixed(a), _fixed(b), _fixed(c), _fixed(d), _fixed(e), _fixed(f)
    for y in range(height):
        across, down = c, f
        for x in range(width):
            is_inside = 0 <= across < width and 0 <= down < height
            source = np.uint64(int(down) * width + int(across))
            out[np.uint64(y * width + x)] = image[source] if is_inside else colour
            across, down = across + a, down + d
        c, f = c + b, f + e


@helper(inline=True)
def _pixel(image: Image, start: int, x: int, width: int) -> Any:
    return cast(bytes_of(image[np.uint64(start + min(max(x, 0), width - 1))]), f64)


@helper(inline=True)
def _cubic(before: Any, first: Any, second: Any, after: Any, part: float) -> Any:
    """Pillow's cubic for warps, which is not the one with which it resizes."""
    bend, twist = (before - first) * 2 + second - after, first - before - second + after
    return first + (second - before + (bend + twist * part) * part) * part


@helper(inline=True)
def _along(image: Image, size: Any, y: int, x: int, part: float, is_cubic: bool) -> Any:
    """Return the channels at `x + part` in row `y`, with the border repeated."""
    start, width = min(max(y, 0), size[0] - 1) * size[1], size[1]
    first = _pixel(image, start, x, width)
    if part == 0:  # Shears and shifts fall between pixels on one axis only.
        return first
    second = _pixel(image, start, x + 1, width)
    if not is_cubic:
        return first + (second - first) * part
    before, after = _pixel(image, start, x - 1, width), _pixel(image, start, x + 2, width)
    return _cubic(before, first, second, after, part)


def warp(image: Image, row: Rows, out: Image) -> bool:
    """Warp as Pillow does: in float64, truncated, with a hard edge to the colour outside."""
    if row[op.FILTER] == op.NEAREST:
        _warp_nearest(image, row, out)
        return True
    size, (a, b, c, d, e, f), is_cubic = size_of(row), _matrix(row), row[op.FILTER] == op.BICUBIC
    height, width = size
    for y in range(height):
        for x in range(width):
            across, down = a * (x + 0.5) + b * (y + 0.5) + c, d * (x + 0.5) + e * (y + 0.5) + f
            if not (0 <= across < width and 0 <= down < height):
                out[np.uint64(y * width + x)] = int(row[op.COLOUR])
                continue
            floors = np.floor(across - 0.5), np.floor(down - 0.5)
            left, top = int(floors[0]), int(floors[1])
            across, down = across - 0.5 - floors[0], down - 0.5 - floors[1]
            value = _along(image, size, top, left, across, is_cubic)
            if down != 0:
                below = _along(image, size, top + 1, left, across, is_cubic)
                if is_cubic:
                    before = _along(image, size, top - 1, left, across, is_cubic)
                    after = _along(image, size, top + 2, left, across, is_cubic)
                    value = _cubic(before, value, below, after, down)
                else:
                    value = value + (below - value) * down
            out[np.uint64(y * width + x)] = word_of(clamped(cast(value, np.int32)))
    return True


@helper(inline=True)
def _on_grid(x: f32, y: f32, terms: Any, side: int) -> f32:
    """Return a coordinate as torch finds it: through float32 from -1 to 1, with fused sums."""
    half = f32(0.5 * side)
    first, second, shift = f32(terms[0]) / half, f32(terms[1]) / half, f32(terms[2]) / half
    place = f32(f64(x * first) + f64(y) * f64(second)) + shift
    return f32(f64(place + f32(1)) * f64(half) - 0.5)


def tensor_warp(image: Image, row: Rows, out: Image) -> bool:
    """Warp as torchvision does with tensors: rounded, with a soft edge."""
    (height, width), (a, b, c, d, e, f) = size_of(row), _matrix(row)
    c, f = (a - 1) * width / 2 + b * height / 2 + c, d * width / 2 + (e - 1) * height / 2 + f
    c, f = (0.0 if abs(c) < 1e-9 else c), (0.0 if abs(f) < 1e-9 else f)
    has_colour = row[op.COLOUR] != op.NO_COLOUR
    colour = cast(bytes_of(np.int32(row[op.COLOUR] if has_colour else 0)), f32)
    for y in range(height):
        for x in range(width):
            centred = f32(x + 0.5 - width / 2), f32(y + 0.5 - height / 2)
            across = _on_grid(centred[0], centred[1], (a, b, c), width)
            down = _on_grid(centred[0], centred[1], (d, e, f), height)
            if row[op.FILTER] == op.NEAREST:
                across, down = np.rint(across), np.rint(down)
            left, top = math.floor(across), math.floor(down)
            value, share = colour * 0, f32(0)
            for near_y in range(max(top, 0), min(top + 2, height)):
                for near_x in range(max(left, 0), min(left + 2, width)):
                    weight = f32((1 - abs(across - near_x)) * (1 - abs(down - near_y)))
                    value += cast(bytes_of(image[near_y * width + near_x]), f32) * weight
                    share += weight
            value = (value - colour) * share + colour if has_colour else value
            out[y * width + x] = word_of(clamped(cast(value + 0.5, np.int32)))
    return True
