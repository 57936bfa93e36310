"""TensorFlow's antialiased resizing of a colour image, in float32, eight values at a time.

Eight rows of the result are made together. Going down, a vector is eight neighbours in a row.
Those rows are then transposed, so that going across, a vector is one column of all eight.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tfbridge.arrays import Bytes, Floats, Ints
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.primitives.vectors import (
    LANES,
    cast,
    load,
    load_columns,
    repeated,
    store,
    store_colours,
)
from tfbridge.images.augment.kernels.channels import Image, clamped, split_floats
from tfbridge.images.resizing.filters import taps

_ROUNDING = np.float32(1 << 23)  # Adding it leaves no bits for a fraction, and rounds half to even.


def resize(rgba: Bytes, out: Bytes) -> None:
    """As `python.lanczos.resize`, to the same values. Both images must be contiguous."""
    (height, width), (new_height, new_width) = rgba.shape[:2], out.shape[:2]
    image, rows = np.ndarray((height, width), np.int32, rgba), out.reshape(new_height, -1)
    if (height, width) == (new_height, new_width):
        _copy(image, rows)
    else:
        _resize(image, *taps(height, new_height), *taps(width, new_width), rows)


@helper(inline=True)
def _padded(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


@helper()
def _to_floats(row: Image, spare: Image, out: Floats, at: int) -> None:
    """Write each eight pixels of a row as three vectors, one for each channel."""
    whole = len(row) // LANES * LANES
    for x in range(whole, len(row)):
        spare[x - whole] = row[x]
    for x in range(0, len(row), LANES):
        channels = split_floats(load(row, x) if x < whole else load(spare, x - whole))
        for channel in range(3):
            store(out, at + 3 * x + channel * LANES, channels[channel])


@helper()
def _down(rows: Floats, starts: Ints, weights: Floats, stride: int, out: Floats, at: int) -> None:
    zero = repeated(np.float32(0))
    for x in range(0, stride, 3 * LANES):
        red = green = blue = zero
        for tap in range(len(weights)):
            place, weight = starts[tap] + x, weights[tap]
            red += load(rows, place) * weight
            green += load(rows, place + LANES) * weight
            blue += load(rows, place + 2 * LANES) * weight
        store(out, at + x, red)
        store(out, at + x + LANES, green)
        store(out, at + x + 2 * LANES, blue)


@helper()
def _transpose(strip: Floats, stride: int, last: int, out: Floats) -> None:
    for x in range(0, stride, 3 * LANES):
        for channel in range(3):
            columns = load_columns(strip, x + channel * LANES, stride, last)
            for column in range(LANES):
                store(out, LANES * (x + 3 * column + channel), columns[column])


@helper(inline=True)
def _level(values: Any) -> Any:
    return cast(clamped(values) + _ROUNDING - _ROUNDING, np.int32)


@helper()
def _across(columns: Floats, firsts: Ints, weights: Floats, out: Image) -> None:
    zero = repeated(np.float32(0))
    for x in range(len(firsts)):
        red = green = blue = zero
        place = 3 * LANES * firsts[x]
        for tap in range(weights.shape[1]):
            weight = weights[x, tap]
            red += load(columns, place) * weight
            green += load(columns, place + LANES) * weight
            blue += load(columns, place + 2 * LANES) * weight
            place += 3 * LANES
        store(out, LANES * x, _level(red) | _level(green) << 8 | _level(blue) << 16)


@helper()
def _write(row: Image, out: Bytes) -> None:
    """Write a row of pixels as three or four bytes each."""
    whole = len(row) // LANES * LANES
    if len(out) == 4 * len(row):
        words = out.view(np.int32)
        for x in range(len(row)):
            words[x] = row[x]
        return
    for x in range(0, whole, LANES):
        store_colours(out, 3 * x, load(row, x))
    for x in range(whole, len(row)):
        for channel in range(3):
            out[3 * x + channel] = row[x] >> 8 * channel


_USES = [
    "backends/numba/primitives/pointers",
    "backends/numba/primitives/vectors",
    "images/augment/kernels/channels",
]


@kernel("(int32[:, ::1], uint8[:, ::1])", uses=_USES)
def _copy(image: Image, out: Bytes) -> None:
    for y in range(len(out)):
        _write(image[y], out[y])


@kernel(
    "(int32[:, ::1], int64[::1], float32[:, ::1], int64[::1], float32[:, ::1], uint8[:, ::1])",
    uses=_USES,
)
def _resize(
    image: Image, tops: Ints, down: Floats, lefts: Ints, across: Floats, out: Bytes
) -> None:
    stride, count, new_width = 3 * _padded(image.shape[1]), down.shape[1], _padded(len(lefts))
    ring, starts = np.empty(count * stride, np.float32), np.empty(count, np.int64)  # Source rows.
    strip, columns = np.empty(LANES * stride, np.float32), np.empty(LANES * stride, np.float32)
    results, lines = np.zeros(LANES * new_width, np.int32), np.empty(LANES * new_width, np.int32)
    spare, done = np.zeros(LANES, np.int32), 0
    for top in range(0, len(tops), LANES):
        rows = min(len(tops) - top, LANES)
        for row in range(rows):
            first = tops[top + row]
            for source in range(max(done, first), first + count):
                _to_floats(image[source], spare, ring, source % count * stride)
            done, slot = first + count, first % count
            for tap in range(count):
                starts[tap] = (slot + tap - count * (slot + tap >= count)) * stride
            _down(ring, starts, down[top + row], stride, strip, row * stride)
        _transpose(strip, stride, rows - 1, columns)
        _across(columns, lefts, across, results)
        for x in range(0, new_width, LANES):
            block = load_columns(results, LANES * x, np.int64(LANES), np.int64(LANES))
            for row in range(LANES):
                store(lines, row * new_width + x, block[row])
        for row in range(rows):
            _write(lines[row * new_width :][: len(lefts)], out[top + row])
