"""The kernel that decodes an area of an ordinary JPEG, to libjpeg-turbo's pixels.

It declines what it is not sure of, which the caller then gives to libjpeg-turbo. The bytes are
untrusted and the inner loops are unchecked, so every size here follows from the checked header.
"""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.primitives.vectors import WIDE
from tfbridge.images.codecs.jpeg_kernels import colour, dct, huffman, scan
from tfbridge.images.codecs.jpeg_kernels import header as fields
from tfbridge.images.codecs.jpeg_kernels.header import (
    ACROSS,
    COMPONENTS,
    DATA,
    DOWN,
    HEIGHT,
    WIDTH,
    read_sizes,
)
from tfbridge.images.codecs.jpeg_kernels.scan import Shorts

__all__ = ["DATA", "MEMORY", "SOURCES", "decode_area", "memory", "read_sizes"]

Pixels = NDArray[np.int32]
Memory = tuple[Ints, Bytes, Shorts, Pixels]

SOURCES = [
    *(
        f"images/codecs/jpeg_kernels/{name}"
        for name in ("colour", "dct", "decoder", "header", "huffman", "scan")
    ),
    *(f"backends/numba/primitives/{name}" for name in ("bits", "pointers", "vectors")),
]
MEMORY = "Tuple((int64[:, ::1], uint8[::1], int16[::1], int32[::1]))"

# The int16 memory has each component's multipliers, then its latest `_LINES` rows of samples, then
# three rows for blending chroma, and then the coefficients of a row of units.
_SAMPLES, _LINES = 3 * dct.MULTIPLIERS, 32
_per_thread = threading.local()


def memory() -> Memory:
    """This thread's memory for tables, a scan, samples and pixels. Larger images get their own.

    Fresh memory would pay for a page fault every thousand pixels.
    """
    if not hasattr(_per_thread, "memory"):
        samples = np.empty(1 << 21, np.int16)
        _per_thread.memory = (
            np.zeros((6, huffman.TABLE_SIZE), np.int64),
            np.empty(1 << 22, np.uint8),
            samples[-samples.ctypes.data % 64 // 2 :],
            np.empty(1 << 22, np.int32),
        )
    return _per_thread.memory  # type: ignore[no-any-return]


class _Grid(NamedTuple):
    """The units that an area needs, and how their samples lie in memory."""

    first_row: int
    stop_row: int
    first_column: int
    columns: int
    stride: int  # Between the rows of any component.


@helper()
def _grid_for(header: Ints, area: Ints) -> _Grid:
    # Subsampled chroma is blended with its neighbours.
    down, across = header[DOWN], header[ACROSS]
    top, bottom = max(area[0] - down + 1, 0), min(area[2] + down - 1, header[HEIGHT])
    left, right = max(area[1] - across + 1, 0), min(area[3] + across - 1, header[WIDTH])
    first = left // (8 * across)
    columns = (right - 1) // (8 * across) + 1 - first
    stride = (8 * across * columns // (2 * WIDE) + 1) * 2 * WIDE + WIDE
    return _Grid(top // (8 * down), (bottom - 1) // (8 * down) + 1, first, columns, stride)


@helper(allocates=True)
def _list_blocks(data: Bytes, header: Ints, stride: int, tables: Ints) -> Ints:
    """Return a row for each block of a unit, or none if the codes are invalid. Builds `tables`.

    A row of units has a strip of 8 rows of coefficients for each row of luma, and for each chroma.
    """
    across, down = header[ACROSS], header[DOWN]
    blocks = np.empty((across * down + header[COMPONENTS] - 1, 5), np.int64)
    for block in range(len(blocks)):
        component = max(block - across * down + 1, 0)
        strip, column = (down + component - 1, 0) if component else divmod(block, across)
        blocks[block, scan.COMPONENT] = component
        blocks[block, scan.FIRST] = 8 * (strip * stride + column)
        blocks[block, scan.STEP] = 8 if component else 8 * across
        for kind in range(2):
            codes, owner = fields.DC_CODES + 3 * kind, 0
            while header[codes + owner] != header[codes + component]:
                owner += 1
            blocks[block, scan.DC_TABLE + kind] = number = 3 * kind + owner
            if not huffman.build_table(data, header[codes + owner], kind == 0, tables[number]):
                return blocks[:0]
    return blocks


@helper(inline=True)
def _line(stride: int, component: int, y: int) -> int:
    """Where a row of samples is."""
    return _SAMPLES + (_LINES * component + (y & _LINES - 1)) * stride


@helper()
def _transform(memory: Shorts, at: int, header: Ints, grid: _Grid, row: int, is_fast: bool) -> bool:
    """Make samples of the row of units at `at`, and return whether all were in range."""
    down, stride, is_in_range = header[DOWN], grid.stride, True
    for strip in range(down + header[COMPONENTS] - 1):
        component = max(strip - down + 1, 0)
        out = _line(stride, component, 8 * (row if component else down * row + strip))
        width = 8 * grid.columns * (1 if component else header[ACROSS])
        own = dct.Strip(at + 8 * strip * stride, component * dct.MULTIPLIERS, out, width, stride)
        is_in_range &= dct.fast(memory, own) if is_fast else dct.accurate(memory, own)
    return is_in_range


@helper()
def _chroma(memory: Shorts, header: Ints, grid: _Grid, component: int, y: int) -> int:
    """Make a row of chroma that has a sample for each pixel, and return where it is."""
    stride, is_tall = grid.stride, header[DOWN] == 2
    near = far = _line(stride, component, y >> 1 if is_tall else y)
    if is_tall:
        other = min(max((y >> 1) + 2 * (y & 1) - 1, 0), header[HEIGHT] - 1 >> 1)
        far = _line(stride, component, other)
    sums = _SAMPLES + 3 * _LINES * stride
    out = sums + component * stride
    if header[ACROSS] == 2:
        width = min(8 * grid.columns, (header[WIDTH] + 1 >> 1) - 8 * grid.first_column)
        colour.blend_across(memory, near, far, width, is_tall, sums, out)
    elif is_tall:
        colour.blend_down(memory, near, far, 8 * grid.columns, y, out)
    else:
        return near
    return out


@helper()
def _write_rows(
    memory: Shorts, header: Ints, grid: _Grid, area: Ints, first: int, stop: int, out: Shorts
) -> None:
    x, width = area[1] - 8 * header[ACROSS] * grid.first_column, area[3] - area[1]
    zero: Any = np.int64(0)  # Numba would compile a helper again for each literal.
    for y in range(first, stop):
        luma, at = _line(grid.stride, zero, y) + x, 2 * (y - area[0]) * width
        if header[COMPONENTS] == 1:
            colour.write_grey(memory, luma, width, out, at)
        else:
            blue = _chroma(memory, header, grid, zero + 1, y) + x
            red = _chroma(memory, header, grid, zero + 2, y) + x
            colour.write_colour(memory, (luma, blue, red), width, out, at)


@helper()
def _clear(values: Shorts) -> None:
    for index in range(len(values)):
        values[index] = 0


@kernel(f"({DATA}, int64[::1], boolean, {MEMORY})", uses=SOURCES)
def decode_area(data: Bytes, area: Ints, is_fast: bool, memory: Memory) -> Pixels:
    """Decode the top, left, bottom and right in `area` as RGBA, with the fast or the accurate DCT.

    The result starts with the pixels, row after row, and lasts until `memory` is used again. It is
    empty if the kernel declines.
    """
    tables, bits, shorts, pixels = memory
    header, declined = np.empty(fields.FIELDS, np.int64), pixels[:0]
    if not fields.read_header(data, header):
        return declined
    top, left, bottom, right = area
    if not (0 <= top < bottom <= header[HEIGHT] and 0 <= left < right <= header[WIDTH]):
        raise IndexError("the area is outside the image")
    grid, stored, down = _grid_for(header, area), data[header[fields.SCAN] :], header[DOWN]
    blocks, stride = _list_blocks(data, header, grid.stride, tables), grid.stride
    per_row = -(-header[WIDTH] // (8 * header[ACROSS]))
    num_units = per_row * -(-header[HEIGHT] // (8 * down))
    # A block takes two bits or more, so a small file cannot claim much memory.
    if not 0 < num_units * len(blocks) <= 4 * len(stored):
        return declined

    interval = header[fields.INTERVAL] or num_units
    starts = np.empty(-(-num_units // interval) + 1, np.int64)
    if len(bits) < len(stored) + scan.OVERRUN:
        bits = np.empty(len(stored) + scan.OVERRUN, np.uint8)
    if not scan.unstuff(stored, bits, starts):
        return declined

    row_at = _SAMPLES + 3 * (_LINES + 1) * stride
    row_end = row_at + 8 * stride * (down + header[COMPONENTS] - 1)
    if len(shorts) < row_end:
        shorts = np.empty(row_end, np.int16)
    if len(pixels) < (bottom - top) * (right - left) + WIDE:
        pixels = np.empty((bottom - top) * (right - left) + WIDE, np.int32)
    for component in range(header[COMPONENTS]):
        quantisers = data[header[fields.QUANTISERS + component] :]
        dct.set_multipliers(quantisers, is_fast, shorts[dct.MULTIPLIERS * component :])
    places = np.zeros(256, np.uint32)
    for index in range(64):
        places[index] = dct.ROWS[index] * stride + dct.COLUMNS[index]

    reading, cursor = (bits, tables, blocks, np.zeros(3, np.int64), places), np.zeros(2, np.int64)
    coefficients, out, written = shorts[row_at:row_end], pixels.view(np.int16), top
    for row in range(grid.first_row, grid.stop_row):
        _clear(coefficients)
        first = row * per_row + grid.first_column
        is_read = scan.read_run(
            reading, starts, interval, cursor, first, grid.columns, coefficients
        )
        if not (is_read and _transform(shorts, row_at, header, grid, row, is_fast)):
            return declined
        # The last row of a tall unit waits for the chroma below it.
        stop = bottom if row + 1 == grid.stop_row else min(8 * down * (row + 1) - down + 1, bottom)
        _write_rows(shorts, header, grid, area, written, stop, out)
        written = max(written, stop)
    # Read as far as `vision.jpeg.decode_top` does, so that both notice the same cuts.
    last = (min(bottom, header[HEIGHT] - 1) // (8 * down) + 1) * per_row - 1
    one: Any = np.int64(1)  # Numba would compile the helper again for a literal.
    is_read = cursor[0] > last or scan.read_run(
        reading, starts, interval, cursor, last, one, coefficients
    )
    return pixels if is_read else declined
