"""Reading the header of an ordinary JPEG: one with a single baseline scan of 8-bit grey or YCbCr.

Anything else is declined, as is anything that libjpeg-turbo would refuse or read in another way.
The header is returned as an array of integers. A table is given by its position in the file, and 0
means that it is missing.
"""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper, kernel

# The fields of a header. An MCU (minimum coded unit) has `H_SAMPLING` x `V_SAMPLING` blocks of
# luma, and one of each chroma. `RESTART_INTERVAL` is the number of MCUs between restart markers.
HEIGHT, WIDTH, COMPONENTS, H_SAMPLING, V_SAMPLING, RESTART_INTERVAL, SCAN_START = range(7)
# Each of these is the first of three fields, with that table's position for each component.
QUANT_TABLES = 7
DC_TABLES = 10
AC_TABLES = 13
# The rest is used only while reading: the position of the frame header, and those of the four
# tables of each kind that a file may define.
_FRAME_START = 16
_DEFINED_QUANT_TABLES = 17
_DEFINED_DC_TABLES = 21
_DEFINED_AC_TABLES = 25
NUM_FIELDS = 29

DATA = "Array(uint8, 1, 'C', readonly=True)"  # In a signature, it admits writable bytes too.
MAX_CODE_BITS = 16
MAX_CODES = 256

# Markers, by their names in the standard. All but the first are without their leading FF.
_SOI = 0xFFD8
_SOF0 = 0xC0  # A baseline frame.
_SOF1 = 0xC1  # An extended sequential frame.
_DHT = 0xC4
_SOS = 0xDA
_DQT = 0xDB
_DRI = 0xDD
_APP0 = 0xE0
_APP14 = 0xEE  # Adobe's, which may say that the components are RGB.
_APP15 = 0xEF
_COM = 0xFE

_QUANT_TABLE_BYTES = 1 + 64  # Its precision and number, and then 8-bit values.
_HUFFMAN_PREFIX_BYTES = 1 + MAX_CODE_BITS  # Its class and number, and the codes of each length.
# A frame header has the precision, height, width and number of components, in 6 bytes. Then each
# component has its identifier, its sampling factors and the number of its quantisation table.
_FRAME_PREFIX_BYTES = 6
_NOT_SUBDIVIDED = 0x11  # The sampling factors of a component with one block in an MCU.
_ADOBE_YCBCR = 1
_MAX_SIDE = 65500  # libjpeg's limit.
_MIN_SUBSAMPLED_WIDTH = 5  # Below it, libjpeg repeats chroma and does not blend it.


@helper(boundscheck=True, inline=True)
def _read_byte(data: Bytes, position: int) -> int:
    return int(np.int64(data[position]))


@helper(boundscheck=True, inline=True)
def _read_uint16(data: Bytes, position: int) -> int:
    return (_read_byte(data, position) << 8) | _read_byte(data, position + 1)


@helper(boundscheck=True)
def count_codes(data: Bytes, position: int) -> int:
    """Return the number of codes in the Huffman table whose 16 counts are at `position`."""
    count = 0
    for i in range(MAX_CODE_BITS):
        count += _read_byte(data, position + i)
    return count


@helper(boundscheck=True)
def _read_quant_tables(data: Bytes, position: int, end: int, header: Ints) -> bool:
    """Note the tables of a DQT segment, and return whether it has nothing but 8-bit ones."""
    while position + _QUANT_TABLE_BYTES <= end and data[position] < 4:
        header[_DEFINED_QUANT_TABLES + _read_byte(data, position)] = position + 1
        position += _QUANT_TABLE_BYTES
    return position == end


@helper(boundscheck=True)
def _read_huffman_tables(data: Bytes, position: int, end: int, header: Ints) -> bool:
    """Note the tables of a DHT segment, and return whether it is valid."""
    while position + _HUFFMAN_PREFIX_BYTES <= end:
        # Only bit 4, which is set for AC, and the two lowest, which are the number, may be set.
        selector = _read_byte(data, position)
        count = count_codes(data, position + 1)
        if selector & 0xEC or not 0 < count <= MAX_CODES:
            return False
        # The shifted bit is worth 4, which leads from the DC tables to the AC ones.
        header[_DEFINED_DC_TABLES + ((selector >> 2) | (selector & 3))] = position + 1
        position += _HUFFMAN_PREFIX_BYTES + count
    return position == end


@helper(boundscheck=True)
def _read_frame_header(data: Bytes, start: int, end: int, header: Ints) -> bool:
    """Read a SOF segment, and return whether it is the first one, and an ordinary one."""
    components = _read_byte(data, start + 5) if end - start > 5 else 0
    if (
        header[_FRAME_START]
        or (components != 1 and components != 3)
        or end - start != _FRAME_PREFIX_BYTES + 3 * components
        or data[start] != 8  # The bits in a sample.
    ):
        return False
    height = _read_uint16(data, start + 1)
    width = _read_uint16(data, start + 3)
    luma = start + _FRAME_PREFIX_BYTES
    h_sampling = _read_byte(data, luma + 1) >> 4
    v_sampling = _read_byte(data, luma + 1) & 15
    if not (min(height, width, h_sampling, v_sampling) > 0 and max(height, width) <= _MAX_SIDE):
        return False
    header[_FRAME_START] = start
    header[HEIGHT] = height
    header[WIDTH] = width
    header[COMPONENTS] = components
    if components == 1:  # Its blocks are stored one by one, whatever the sampling says.
        header[H_SAMPLING] = 1
        header[V_SAMPLING] = 1
        return max(h_sampling, v_sampling) <= 4
    header[H_SAMPLING] = h_sampling
    header[V_SAMPLING] = v_sampling
    blue = luma + 3
    red = luma + 6
    luma_id = data[luma]
    blue_id = data[blue]
    red_id = data[red]
    return bool(
        max(h_sampling, v_sampling) <= 2
        and data[blue + 1] == data[red + 1] == _NOT_SUBDIVIDED
        and (h_sampling == 1 or width >= _MIN_SUBSAMPLED_WIDTH)
        and luma_id != blue_id != red_id != luma_id
        and luma_id != ord("R")  # Components named R, G and B may not be YCbCr.
    )


@helper(boundscheck=True)
def _read_scan_header(data: Bytes, start: int, end: int, header: Ints) -> bool:
    """Read a SOS segment, and return whether its scan holds the whole image."""
    components = header[COMPONENTS]
    if not components or end - start != 4 + 2 * components or data[start] != components:
        return False
    for component in range(components):
        # Here a component has its identifier, and then the numbers of its DC and AC tables.
        in_frame = header[_FRAME_START] + _FRAME_PREFIX_BYTES + 3 * component
        in_scan = start + 1 + 2 * component
        selectors = _read_byte(data, in_scan + 1)
        # The tables' numbers must all be from 0 to 3.
        if data[in_frame] != data[in_scan] or data[in_frame + 2] > 3 or selectors & 0xCC:
            return False
        quant_table = header[_DEFINED_QUANT_TABLES + _read_byte(data, in_frame + 2)]
        dc_table = header[_DEFINED_DC_TABLES + (selectors >> 4)]
        ac_table = header[_DEFINED_AC_TABLES + (selectors & 3)]
        header[QUANT_TABLES + component] = quant_table
        header[DC_TABLES + component] = dc_table
        header[AC_TABLES + component] = ac_table
        if not min(quant_table, dc_table, ac_table):
            return False
    header[SCAN_START] = end
    # It must have coefficients 0 to 63, without successive approximation.
    return _read_uint16(data, end - 3) == 63 and _read_byte(data, end - 1) == 0


@helper(boundscheck=True)
def read_header(data: Bytes, header: Ints) -> bool:
    """Fill `header`, which has `NUM_FIELDS` numbers, and return whether the JPEG is ordinary."""
    for field in range(NUM_FIELDS):
        header[field] = 0
    is_valid = len(data) > 2 and _read_uint16(data, 0) == _SOI
    may_be_rgb = False
    end = 2
    # A segment is FF, its marker, a length that counts itself, and its content.
    while is_valid and end + 4 <= len(data) and data[end] == 0xFF:
        marker = data[end + 1]
        start = end + 4
        end += 2 + _read_uint16(data, end + 2)
        if not start <= end < len(data):
            return False
        if marker == _SOS:
            is_whole = _read_scan_header(data, start, end, header)
            return is_whole and not (may_be_rgb and header[COMPONENTS] > 1)
        if marker == _DQT:
            is_valid = _read_quant_tables(data, start, end, header)
        elif marker == _DHT:
            is_valid = _read_huffman_tables(data, start, end, header)
        elif _SOF0 <= marker <= _SOF1:
            is_valid = _read_frame_header(data, start, end, header)
        elif marker == _DRI and end - start == 2:
            header[RESTART_INTERVAL] = _read_uint16(data, start)
        elif marker == _APP14 and end - start >= 12 and data[start] == ord("A"):
            colour_transform = data[start + 11]
            may_be_rgb |= colour_transform != _ADOBE_YCBCR
        else:
            is_valid = _APP0 <= marker <= _APP15 or marker == _COM
    return False


@kernel(f"({DATA}, int64[:, ::1], int64)", boundscheck=True)
def read_sizes(data: Bytes, spans: Ints, max_pixels: int) -> Ints:
    """Return the height and width of the JPEG in each span, or 0 and 0 where it declines."""
    sizes = np.zeros((len(spans), 2), np.int64)
    header = np.empty(NUM_FIELDS, np.int64)
    for row in range(len(spans)):
        is_ordinary = read_header(data[spans[row, 0] : spans[row, 1]], header)
        if is_ordinary and header[HEIGHT] * header[WIDTH] <= max_pixels:
            sizes[row, 0] = header[HEIGHT]
            sizes[row, 1] = header[WIDTH]
    return sizes
