"""The kernel for TensorFlow's antialiased resizing of a colour image, eight floats at a time.

An output value is a weighted sum of source values, its taps. Eight rows of the result, a strip, are
made together. In the vertical pass, a vector is eight neighbours in a row. The strip is then
transposed, so that in the horizontal pass, a vector is one column of all eight rows.

A pixel is an int32. A row of floats has a red, a green and a blue vector for each eight pixels.
"""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Bytes, Floats, Ints
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.primitives.shuffles import load_columns, store_colours
from tfbridge.backends.numba.primitives.vectors import LANES, Vector, broadcast, cast, load, store
from tfbridge.images.augment.kernels.channels import Image, clamp, split_floats
from tfbridge.images.resizing.filters import compute_taps

_ROUNDING = np.float32(1 << 23)  # Adding it leaves no bits for a fraction, and rounds half to even.
_USES = [
    "backends/numba/primitives/pointers",
    "backends/numba/primitives/shuffles",
    "backends/numba/primitives/vectors",
    "images/augment/kernels/channels",
]


def resize(rgba: Bytes, out: Bytes) -> None:
    """Resize an RGBA image into `out`, which has three or four channels. Both must be contiguous.

    The colours equal those of `lanczos_reference.resize`.
    """
    height, width, _ = rgba.shape
    new_height, new_width, _ = out.shape
    image = np.ndarray((height, width), np.int32, rgba)
    out_rows = out.reshape(new_height, -1)
    if (height, width) == (new_height, new_width):
        _copy(image, out_rows)
    else:
        tops, row_weights = compute_taps(height, new_height)
        lefts, column_weights = compute_taps(width, new_width)
        _resize(image, tops, row_weights, lefts, column_weights, out_rows)


@helper(inline=True)
def _round_up_to_lanes(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


@helper()
def _convert_to_floats(row: Image, tail: Image, out: Floats, start: int) -> None:
    """Write a row of pixels as a row of floats. `tail` is room for its last, partial vector."""
    tail_start = len(row) // LANES * LANES
    for x in range(tail_start, len(row)):
        tail[x - tail_start] = row[x]
    for x in range(0, len(row), LANES):
        pixels = load(row, x) if x < tail_start else load(tail, x - tail_start)
        channels = split_floats(pixels)
        for channel in range(3):
            store(out, start + 3 * x + channel * LANES, channels[channel])


@helper()
def _resize_vertically(
    rows: Floats, row_starts: Ints, weights: Floats, stride: int, out: Floats, start: int
) -> None:
    """Write the weighted sum of the rows of floats at `row_starts`."""
    zero = broadcast(np.float32(0))
    for x in range(0, stride, 3 * LANES):
        red = green = blue = zero
        for tap in range(len(weights)):
            index = row_starts[tap] + x
            weight = weights[tap]
            red += load(rows, index) * weight
            green += load(rows, index + LANES) * weight
            blue += load(rows, index + 2 * LANES) * weight
        store(out, start + x, red)
        store(out, start + x + LANES, green)
        store(out, start + x + 2 * LANES, blue)


@helper()
def _transpose_strip(strip: Floats, stride: int, last_row: int, out: Floats) -> None:
    """Write a red, a green and a blue vector for each column of a strip."""
    for x in range(0, stride, 3 * LANES):
        for channel in range(3):
            columns = load_columns(strip, x + channel * LANES, stride, last_row)
            for column in range(LANES):
                store(out, LANES * (x + 3 * column + channel), columns[column])


@helper(inline=True)
def _round_to_level(values: Vector) -> Vector:
    levels: Vector = cast(clamp(values) + _ROUNDING - _ROUNDING, np.int32)
    return levels


@helper()
def _resize_horizontally(columns: Floats, lefts: Ints, weights: Floats, out: Image) -> None:
    """Write a vector of pixels for each column of the result, from a transposed strip."""
    zero = broadcast(np.float32(0))
    for x in range(len(lefts)):
        red = green = blue = zero
        index = 3 * LANES * lefts[x]
        for tap in range(weights.shape[1]):
            weight = weights[x, tap]
            red += load(columns, index) * weight
            green += load(columns, index + LANES) * weight
            blue += load(columns, index + 2 * LANES) * weight
            index += 3 * LANES
        pixels = _round_to_level(red) | (_round_to_level(green) << 8)
        pixels |= _round_to_level(blue) << 16
        store(out, LANES * x, pixels)


@helper()
def _write_row(row: Image, out: Bytes) -> None:
    """Write a row of pixels as three or four bytes each, whichever fills `out`."""
    tail_start = len(row) // LANES * LANES
    if len(out) == 4 * len(row):
        out_pixels = out.view(np.int32)
        for x in range(len(row)):
            out_pixels[x] = row[x]
        return
    for x in range(0, tail_start, LANES):
        store_colours(out, 3 * x, load(row, x))
    for x in range(tail_start, len(row)):
        for channel in range(3):
            out[3 * x + channel] = row[x] >> (8 * channel)


@kernel("(int32[:, ::1], uint8[:, ::1])", uses=_USES)
def _copy(image: Image, out: Bytes) -> None:
    for y in range(len(out)):
        _write_row(image[y], out[y])


@kernel(
    "(int32[:, ::1], int64[::1], float32[:, ::1], int64[::1], float32[:, ::1], uint8[:, ::1])",
    uses=_USES,
)
def _resize(
    image: Image, tops: Ints, row_weights: Floats, lefts: Ints, column_weights: Floats, out: Bytes
) -> None:
    """Resize an image. `tops` and `lefts` are the first taps of each output row and column."""
    stride = 3 * _round_up_to_lanes(image.shape[1])
    num_taps = row_weights.shape[1]
    padded_width = _round_up_to_lanes(len(lefts))
    # The latest source rows as floats. Row y is number y % num_taps.
    ring = np.empty(num_taps * stride, np.float32)
    row_starts = np.empty(num_taps, np.int64)
    strip = np.empty(LANES * stride, np.float32)
    columns = np.empty(LANES * stride, np.float32)
    out_columns = np.zeros(LANES * padded_width, np.int32)
    out_rows = np.empty(LANES * padded_width, np.int32)
    tail = np.zeros(LANES, np.int32)
    next_source = 0
    for strip_top in range(0, len(tops), LANES):
        num_rows = min(len(tops) - strip_top, LANES)
        for row in range(num_rows):
            first_source = tops[strip_top + row]
            for source in range(max(next_source, first_source), first_source + num_taps):
                _convert_to_floats(image[source], tail, ring, source % num_taps * stride)
            next_source = first_source + num_taps
            first_in_ring = first_source % num_taps
            for tap in range(num_taps):
                in_ring = first_in_ring + tap
                wrap = num_taps if in_ring >= num_taps else 0
                row_starts[tap] = (in_ring - wrap) * stride
            weights = row_weights[strip_top + row]
            _resize_vertically(ring, row_starts, weights, stride, strip, row * stride)
        _transpose_strip(strip, stride, num_rows - 1, columns)
        _resize_horizontally(columns, lefts, column_weights, out_columns)
        # Transpose the result back into rows.
        for x in range(0, padded_width, LANES):
            block = load_columns(out_columns, LANES * x, np.int64(LANES), np.int64(LANES))
            for row in range(LANES):
                store(out_rows, row * padded_width + x, block[row])
        for row in range(num_rows):
            _write_row(out_rows[row * padded_width :][: len(lefts)], out[strip_top + row])
