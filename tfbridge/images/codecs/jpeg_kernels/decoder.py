"""The kernel that decodes an area of an ordinary JPEG, to libjpeg-turbo's pixels.

An ordinary JPEG has a single baseline scan of 8-bit grey or YCbCr, stored as MCUs (minimum coded
units) of a few 8 x 8 blocks. The kernel takes one row of MCUs at a time. It reads the coefficients
of those that touch the area, inverts the DCT, and converts the samples to RGBA.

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
from tfbridge.images.codecs.jpeg_kernels.header import (
    COMPONENTS,
    DATA,
    DC_TABLES,
    H_SAMPLING,
    HEIGHT,
    NUM_FIELDS,
    QUANT_TABLES,
    RESTART_INTERVAL,
    SCAN_START,
    V_SAMPLING,
    WIDTH,
    read_header,
    read_sizes,
)
from tfbridge.images.codecs.jpeg_kernels.scan import Shorts

__all__ = ["DATA", "MEMORY", "SOURCES", "Memory", "decode_area", "memory", "read_sizes"]

Pixels = NDArray[np.int32]
Memory = tuple[Ints, Bytes, Shorts, Pixels]  # For Huffman tables, the scan, samples and pixels.
MEMORY = "Tuple((int64[:, ::1], uint8[::1], int16[::1], int32[::1]))"

SOURCES = [
    "images/codecs/jpeg_kernels/colour",
    "images/codecs/jpeg_kernels/dct",
    "images/codecs/jpeg_kernels/decoder",
    "images/codecs/jpeg_kernels/header",
    "images/codecs/jpeg_kernels/huffman",
    "images/codecs/jpeg_kernels/scan",
    "backends/numba/primitives/bits",
    "backends/numba/primitives/pointers",
    "backends/numba/primitives/shuffles",
    "backends/numba/primitives/vectors",
]

_TOP, _LEFT, _BOTTOM, _RIGHT = range(4)  # The fields of an area.
_MAX_COMPONENTS = 3
_CACHE_LINE_BYTES = 64

# The int16 memory holds, in order:
# - each component's multipliers;
# - for each component, a ring of its latest `_RING_ROWS` rows of samples;
# - three rows for upsampling chroma;
# - the coefficients of a row of MCUs, as a strip of 8 rows for each row of luma blocks, and one for
#   each chroma.
_RINGS_START = _MAX_COMPONENTS * dct.NUM_MULTIPLIERS
_RING_ROWS = 32

_per_thread = threading.local()


def memory() -> Memory:
    """Return this thread's memory for `decode_area`, which allocates more for a larger image.

    Fresh memory would pay for a page fault every thousand pixels.
    """
    if not hasattr(_per_thread, "memory"):
        tables = np.zeros((2 * _MAX_COMPONENTS, huffman.TABLE_SIZE), np.int64)
        scan_data = np.empty(1 << 22, np.uint8)
        samples = np.empty(1 << 21, np.int16)
        bytes_to_align = -samples.ctypes.data % _CACHE_LINE_BYTES
        aligned_samples = samples[bytes_to_align // samples.itemsize :]
        pixels = np.empty(1 << 22, np.int32)
        _per_thread.memory = tables, scan_data, aligned_samples, pixels
    thread_memory: Memory = _per_thread.memory
    return thread_memory


class _Grid(NamedTuple):
    """The rows and columns of MCUs that an area needs, and how their samples lie in memory."""

    first_row: int
    stop_row: int
    first_column: int
    num_columns: int
    stride: int  # Between the rows of any component.


@helper()
def _grid_for(header: Ints, area: Ints) -> _Grid:
    v_sampling = header[V_SAMPLING]
    h_sampling = header[H_SAMPLING]
    # Subsampled chroma is blended with its neighbours, so it needs one more pixel on each side.
    top = max(area[_TOP] - v_sampling + 1, 0)
    bottom = min(area[_BOTTOM] + v_sampling - 1, header[HEIGHT])
    left = max(area[_LEFT] - h_sampling + 1, 0)
    right = min(area[_RIGHT] + h_sampling - 1, header[WIDTH])
    mcu_width = 8 * h_sampling
    mcu_height = 8 * v_sampling
    first_column = left // mcu_width
    num_columns = (right - 1) // mcu_width + 1 - first_column
    # Vectors may go past a row's end, so there is room after it.
    stride = (mcu_width * num_columns // (2 * WIDE) + 1) * 2 * WIDE + WIDE
    first_row = top // mcu_height
    stop_row = (bottom - 1) // mcu_height + 1
    return _Grid(first_row, stop_row, first_column, num_columns, stride)


@helper(allocates=True)
def _prepare_blocks(data: Bytes, header: Ints, stride: int, tables: Ints) -> Ints:
    """Build the Huffman `tables`, and return the row that `scan` needs for each block of an MCU.

    Return no rows if a table is invalid.
    """
    h_sampling = header[H_SAMPLING]
    v_sampling = header[V_SAMPLING]
    num_luma_blocks = h_sampling * v_sampling
    blocks = np.empty((num_luma_blocks + header[COMPONENTS] - 1, scan.BLOCK_COLUMNS), np.int64)
    for block in range(len(blocks)):
        component = max(block - num_luma_blocks + 1, 0)
        if component:
            strip = v_sampling + component - 1
            column = 0
        else:
            strip, column = divmod(block, h_sampling)
        blocks[block, scan.COMPONENT] = component
        blocks[block, scan.OUT_START] = 8 * (strip * stride + column)
        blocks[block, scan.OUT_STRIDE] = 8 if component else 8 * h_sampling
        for table_class in range(2):  # DC, and then AC.
            fields = DC_TABLES + _MAX_COMPONENTS * table_class
            # Components with the same stored table share that of the first of them.
            owner = 0
            while header[fields + owner] != header[fields + component]:
                owner += 1
            table = _MAX_COMPONENTS * table_class + owner
            blocks[block, scan.DC_TABLE + table_class] = table * huffman.TABLE_SIZE
            is_dc = table_class == 0
            if not huffman.build_table(data, header[fields + owner], is_dc, tables[table]):
                return blocks[:0]
    return blocks


@helper(inline=True)
def _row_start(stride: int, component: int, y: int) -> int:
    """Return the position of a component's row of samples, in its ring."""
    return _RINGS_START + (_RING_ROWS * component + (y & (_RING_ROWS - 1))) * stride


@helper()
def _invert_dct(
    memory: Shorts, start: int, header: Ints, grid: _Grid, mcu_row: int, is_fast: bool
) -> bool:
    """Turn the coefficients at `start` into samples, and return whether all were in range."""
    v_sampling = header[V_SAMPLING]
    stride = grid.stride
    is_in_range = True
    for number in range(v_sampling + header[COMPONENTS] - 1):
        component = max(number - v_sampling + 1, 0)
        block_row = mcu_row if component else v_sampling * mcu_row + number
        samples = _row_start(stride, component, 8 * block_row)
        width = 8 * grid.num_columns * (1 if component else header[H_SAMPLING])
        coefficients = start + 8 * number * stride
        strip = dct.Strip(coefficients, component * dct.NUM_MULTIPLIERS, samples, width, stride)
        if is_fast:
            is_in_range &= dct.invert_fast(memory, strip)
        else:
            is_in_range &= dct.invert_accurately(memory, strip)
    return is_in_range


@helper()
def _upsample_chroma(memory: Shorts, header: Ints, grid: _Grid, component: int, y: int) -> int:
    """Make a row of chroma with a sample for each pixel of row `y`, and return its position."""
    stride = grid.stride
    is_tall = header[V_SAMPLING] == 2
    near = far = _row_start(stride, component, y >> 1 if is_tall else y)
    if is_tall:
        neighbour = (y >> 1) + 2 * (y & 1) - 1  # Above for an even row, and below for an odd one.
        far_y = min(max(neighbour, 0), (header[HEIGHT] - 1) >> 1)
        far = _row_start(stride, component, far_y)
    spare_row = _RINGS_START + _MAX_COMPONENTS * _RING_ROWS * stride
    out = spare_row + component * stride
    if header[H_SAMPLING] == 2:
        chroma_width = (header[WIDTH] + 1) >> 1
        width = min(8 * grid.num_columns, chroma_width - 8 * grid.first_column)
        colour.upsample_horizontally(memory, near, far, width, is_tall, spare_row, out)
    elif is_tall:
        colour.upsample_vertically(memory, near, far, 8 * grid.num_columns, y, out)
    else:
        return near
    return out


@helper()
def _write_pixels(
    memory: Shorts, header: Ints, grid: _Grid, area: Ints, first_y: int, stop_y: int, out: Shorts
) -> None:
    """Write the area's pixels in the image's rows from `first_y` up to `stop_y`."""
    x = area[_LEFT] - 8 * header[H_SAMPLING] * grid.first_column
    width = area[_RIGHT] - area[_LEFT]
    zero: Any = np.int64(0)  # Numba would compile a helper again for each literal.
    for y in range(first_y, stop_y):
        luma_row = _row_start(grid.stride, zero, y) + x
        out_start = 2 * (y - area[_TOP]) * width
        if header[COMPONENTS] == 1:
            colour.write_grey(memory, luma_row, width, out, out_start)
        else:
            cb_row = _upsample_chroma(memory, header, grid, zero + 1, y) + x
            cr_row = _upsample_chroma(memory, header, grid, zero + 2, y) + x
            colour.write_colour(memory, (luma_row, cb_row, cr_row), width, out, out_start)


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
    tables, scan_data, shorts, pixels = memory
    header = np.empty(NUM_FIELDS, np.int64)
    declined = pixels[:0]
    if not read_header(data, header):
        return declined
    top, left, bottom, right = area
    if not (0 <= top < bottom <= header[HEIGHT] and 0 <= left < right <= header[WIDTH]):
        raise IndexError("the area is outside the image")
    grid = _grid_for(header, area)
    stored_scan = data[header[SCAN_START] :]
    v_sampling = header[V_SAMPLING]
    mcu_height = 8 * v_sampling
    stride = grid.stride
    blocks = _prepare_blocks(data, header, stride, tables)
    mcus_per_row = -(-header[WIDTH] // (8 * header[H_SAMPLING]))
    num_mcus = mcus_per_row * -(-header[HEIGHT] // mcu_height)
    # A block takes two bits or more, so a small file cannot claim much memory.
    if not 0 < num_mcus * len(blocks) <= 4 * len(stored_scan):
        return declined

    # Copy the scan without its markers, and find its restart intervals.
    mcus_per_interval = header[RESTART_INTERVAL] or num_mcus
    num_intervals = -(-num_mcus // mcus_per_interval)
    interval_starts = np.empty(num_intervals + 1, np.int64)
    if len(scan_data) < len(stored_scan) + scan.OVERRUN:
        scan_data = np.empty(len(stored_scan) + scan.OVERRUN, np.uint8)
    if not scan.unstuff(stored_scan, scan_data, interval_starts):
        return declined

    # Lay out the memory, and get more where the thread's is too small.
    strips_start = _RINGS_START + _MAX_COMPONENTS * (_RING_ROWS + 1) * stride
    strips_end = strips_start + 8 * stride * (v_sampling + header[COMPONENTS] - 1)
    if len(shorts) < strips_end:
        shorts = np.empty(strips_end, np.int16)
    padded_size = (bottom - top) * (right - left) + WIDE
    if len(pixels) < padded_size:
        pixels = np.empty(padded_size, np.int32)
    for component in range(header[COMPONENTS]):
        quant_table = data[header[QUANT_TABLES + component] :]
        dct.write_multipliers(quant_table, is_fast, shorts[dct.NUM_MULTIPLIERS * component :])
    offsets = np.zeros(256, np.uint32)  # The end of a block takes the index far past 63.
    for index in range(64):
        offsets[index] = dct.ZIGZAG_ROWS[index] * stride + dct.ZIGZAG_COLUMNS[index]

    dc_values = np.zeros(_MAX_COMPONENTS, np.int64)
    state = scan.Scan(
        scan_data, tables.reshape(tables.size), blocks.reshape(blocks.size), dc_values, offsets
    )
    cursor = np.zeros(2, np.int64)
    strips = shorts[strips_start:strips_end]
    out = pixels.view(np.int16)
    next_y = top
    _clear(strips)  # From here on, the inverse DCT clears what it has read.
    for mcu_row in range(grid.first_row, grid.stop_row):
        first_mcu = mcu_row * mcus_per_row + grid.first_column
        is_intact = scan.read_mcus(
            state, interval_starts, mcus_per_interval, cursor, first_mcu, grid.num_columns, strips
        )
        if not (is_intact and _invert_dct(shorts, strips_start, header, grid, mcu_row, is_fast)):
            return declined
        if mcu_row + 1 == grid.stop_row:
            stop_y = bottom
        else:  # With vertical subsampling, the last row of pixels waits for the chroma below it.
            stop_y = min(mcu_height * (mcu_row + 1) - v_sampling + 1, bottom)
        _write_pixels(shorts, header, grid, area, next_y, stop_y, out)
        next_y = max(next_y, stop_y)

    # Read as far as `jpeg.salvage_rows` does, so that both notice the same truncations.
    last_mcu = (min(bottom, header[HEIGHT] - 1) // mcu_height + 1) * mcus_per_row - 1
    count: Any = np.int64(1)  # Numba would compile the helper again for a literal.
    is_intact = cursor[scan.NEXT_MCU] > last_mcu or scan.read_mcus(
        state, interval_starts, mcus_per_interval, cursor, last_mcu, count, strips
    )
    return pixels if is_intact else declined
