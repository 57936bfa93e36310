"""Reading the header of an ordinary JPEG: one baseline scan of 8-bit grey or YCbCr.

Anything else is declined, as is anything that libjpeg-turbo would refuse or read in another way.
"""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper, kernel

# The fields of a header. A unit has `ACROSS` x `DOWN` blocks of luma, and one of each chroma.
# `INTERVAL` is the number of units between restart markers, and `SCAN` is where the data starts.
HEIGHT, WIDTH, COMPONENTS, ACROSS, DOWN, INTERVAL, SCAN = range(7)
# Then come, for each component, the places in the data of its three tables.
QUANTISERS, DC_CODES, AC_CODES = 7, 10, 13
# The rest is for reading: the places of the frame and of the tables, by their numbers.
_FRAME, _NUMBERED_QUANTISERS, _NUMBERED_CODES = 16, 17, 21
FIELDS = 29
DATA = "Array(uint8, 1, 'C', readonly=True)"  # In a signature, it admits writable bytes too.

_BASELINE, _EXTENDED, _CODES, _SCAN, _QUANTISERS, _INTERVAL = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD
_FIRST_APPLICATION, _ADOBE, _LAST_APPLICATION, _COMMENT = 0xE0, 0xEE, 0xEF, 0xFE
_MAX_SIDE = 65500  # libjpeg's limit.
_MIN_SUBSAMPLED_WIDTH = 5  # Below it, libjpeg repeats chroma and does not blend it.

_checked = helper(boundscheck=True)


@helper(boundscheck=True, inline=True)
def _byte(data: Bytes, at: int) -> int:
    return int(np.int64(data[at]))


@helper(boundscheck=True, inline=True)
def _word(data: Bytes, at: int) -> int:
    return _byte(data, at) << 8 | _byte(data, at + 1)


@_checked
def count_codes(data: Bytes, at: int) -> int:
    """Return the number of codes in the Huffman table whose 16 counts are at `at`."""
    count = 0
    for length in range(16):
        count += _byte(data, at + length)
    return count


@_checked
def _read_quantisers(data: Bytes, at: int, end: int, header: Ints) -> bool:
    while at + 65 <= end and data[at] < 4:
        header[_NUMBERED_QUANTISERS + _byte(data, at)] = at + 1
        at += 65
    return at == end


@_checked
def _read_codes(data: Bytes, at: int, end: int, header: Ints) -> bool:
    while at + 17 <= end:
        name, count = _byte(data, at), count_codes(data, at + 1)
        if name & 0xEC or not 0 < count <= 256:
            return False
        header[_NUMBERED_CODES + (name >> 2 | name & 3)] = at + 1
        at += 17 + count
    return at == end


@_checked
def _read_frame(data: Bytes, at: int, end: int, header: Ints) -> bool:
    components = _byte(data, at + 5) if end - at > 5 else 0
    if header[_FRAME] or components | 2 != 3 or end - at != 6 + 3 * components or data[at] != 8:
        return False
    height, width = _word(data, at + 1), _word(data, at + 3)
    across, down = _byte(data, at + 7) >> 4, _byte(data, at + 7) & 15
    if not (min(height, width, across, down) > 0 and max(height, width) <= _MAX_SIDE):
        return False
    header[_FRAME], header[HEIGHT], header[WIDTH], header[COMPONENTS] = (
        at,
        height,
        width,
        components,
    )
    if components == 1:  # Its blocks are stored one by one, whatever the sampling says.
        header[ACROSS] = header[DOWN] = 1
        return max(across, down) <= 4
    header[ACROSS], header[DOWN] = across, down
    first, second, third = data[at + 6], data[at + 9], data[at + 12]
    return bool(
        max(across, down) <= 2
        and data[at + 10] == data[at + 13] == 0x11
        and (across == 1 or width >= _MIN_SUBSAMPLED_WIDTH)
        and first != second != third != first
        and first != ord("R")  # Those named R, G and B may not be YCbCr.
    )


@_checked
def _read_scan(data: Bytes, at: int, end: int, header: Ints) -> bool:
    components = header[COMPONENTS]
    if not components or end - at != 4 + 2 * components or data[at] != components:
        return False
    for own in range(components):
        in_frame, names = header[_FRAME] + 6 + 3 * own, _byte(data, at + 2 + 2 * own)
        if data[in_frame] != data[at + 1 + 2 * own] or data[in_frame + 2] > 3 or names & 0xCC:
            return False
        header[QUANTISERS + own] = header[_NUMBERED_QUANTISERS + _byte(data, in_frame + 2)]
        header[DC_CODES + own] = header[_NUMBERED_CODES + (names >> 4)]
        header[AC_CODES + own] = header[_NUMBERED_CODES + 4 + (names & 3)]
        if not min(header[QUANTISERS + own], header[DC_CODES + own], header[AC_CODES + own]):
            return False
    header[SCAN] = end
    return _word(data, end - 3) == 63 and _byte(data, end - 1) == 0


@_checked
def read_header(data: Bytes, header: Ints) -> bool:
    """Fill `header`, which has `FIELDS` numbers, and return whether the JPEG is an ordinary one."""
    for field in range(FIELDS):
        header[field] = 0
    is_sound, may_be_rgb, end = len(data) > 2 and _word(data, 0) == 0xFFD8, False, 2
    while is_sound and end + 4 <= len(data) and data[end] == 0xFF:
        marker, at = data[end + 1], end + 4
        end += 2 + _word(data, end + 2)
        if not at <= end < len(data):
            return False
        if marker == _SCAN:
            return _read_scan(data, at, end, header) and not (may_be_rgb and header[COMPONENTS] > 1)
        if marker == _QUANTISERS:
            is_sound = _read_quantisers(data, at, end, header)
        elif marker == _CODES:
            is_sound = _read_codes(data, at, end, header)
        elif _BASELINE <= marker <= _EXTENDED:
            is_sound = _read_frame(data, at, end, header)
        elif marker == _INTERVAL and end - at == 2:
            header[INTERVAL] = _word(data, at)
        elif marker == _ADOBE and end - at >= 12 and data[at] == ord("A"):
            may_be_rgb |= data[at + 11] != 1
        else:
            is_sound = _FIRST_APPLICATION <= marker <= _LAST_APPLICATION or marker == _COMMENT
    return False


@kernel(f"({DATA}, int64[:, ::1], int64)", True)
def read_sizes(data: Bytes, spans: Ints, max_pixels: int) -> Ints:
    """Return the height and width of the JPEG in each span, or 0 and 0 where it declines."""
    sizes, header = np.zeros((len(spans), 2), np.int64), np.empty(FIELDS, np.int64)
    for row in range(len(spans)):
        is_ordinary = read_header(data[spans[row, 0] : spans[row, 1]], header)
        if is_ordinary and header[HEIGHT] * header[WIDTH] <= max_pixels:
            sizes[row, 0], sizes[row, 1] = header[HEIGHT], header[WIDTH]
    return sizes
