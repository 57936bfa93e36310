"""Cutting from a JPEG a smaller one that holds just the part needed, with the same pixels.

Decoding can stop after any row. With restart markers it can also start at any of them, so
intervals that tile the image can be joined into a JPEG of their own.

The same source runs as plain Python and under Numba. It knows ordinary baseline files, and
declines anything else, which the caller decodes in the careful way.
"""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Bytes, Ints

# The columns of a layout. Sizes of the minimum coded unit are in pixels, the interval in units.
HEIGHT, WIDTH, UNIT_HEIGHT, UNIT_WIDTH, INTERVAL, START, SIZE_AT, SCAN_AT, END = range(9)

_BASELINE, _EXTENDED, TABLES, SCAN, _RESTART_INTERVAL = 0xC0, 0xC1, 0xC4, 0xDA, 0xDD
_FIRST_RESTART, _END_OF_IMAGE = 0xD0, 0xD9
_BLOCK = 8


def find_markers(data: Bytes, start: int, end: int, found: Ints) -> int:
    """Fill `found` with the first places of FF and then neither 00 nor FF. Returns their count."""
    places = start + np.flatnonzero(data[start : end - 1] == 0xFF)
    places = places[(data[places + 1] != 0) & (data[places + 1] != 0xFF)][: len(found)]
    found[: len(places)] = places
    return len(places)


def copy(data: Bytes, start: int, end: int, out: Bytes, at: int) -> None:
    """Copy `data[start:end]` into `out` at `at`."""
    out[at : at + end - start] = data[start:end]


def byte_at(data: Bytes, at: int) -> int:
    return int(np.int64(data[at]))


def word_at(data: Bytes, at: int) -> int:
    """Return the big-endian 16-bit number at `at`."""
    return byte_at(data, at) << 8 | byte_at(data, at + 1)


def _read_frame(data: Bytes, start: int, end: int, layout: Ints) -> int:
    """Read a frame header into `layout`. Returns the number of components, or 0 to decline."""
    components = byte_at(data, start + 5) if end - start > 5 else 0
    if components not in (1, 3) or end - start != 6 + 3 * components or data[start] != 8:
        return 0
    down = across = 1
    for at in range(start + 7, end if components > 1 else 0, 3):
        across, down = max(across, byte_at(data, at) >> 4), max(down, byte_at(data, at) & 15)
    layout[HEIGHT], layout[WIDTH] = word_at(data, start + 1), word_at(data, start + 3)
    layout[UNIT_HEIGHT], layout[UNIT_WIDTH] = _BLOCK * down, _BLOCK * across
    layout[SIZE_AT] = start + 1
    return components


def _read_layout(data: Bytes, position: int, end: int, layout: Ints) -> bool:
    if end - position < 4 or word_at(data, position) != 0xFFD8:
        return False
    layout[START], layout[END] = position, end
    position, components = position + 2, 0
    while position + 4 <= end and data[position] == 0xFF:
        marker, start = byte_at(data, position + 1), position + 4
        position += 2 + word_at(data, position + 2)
        is_segment = 0xC0 <= marker < 0xFF and not _FIRST_RESTART <= marker <= _END_OF_IMAGE
        if not (is_segment and start <= position < end):
            return False
        if marker == SCAN:
            layout[SCAN_AT] = position
            has_all = components > 0 and position - start == 4 + 2 * components
            return (
                has_all and word_at(data, position - 3) == 63 and byte_at(data, position - 1) == 0
            )
        if marker == _RESTART_INTERVAL and position - start == 2:
            layout[INTERVAL] = word_at(data, start)
        elif marker < _FIRST_RESTART and marker != TABLES:
            if components or marker not in (_BASELINE, _EXTENDED):
                return False
            components = _read_frame(data, start, position, layout)
            if not components:
                return False
    return False


def read_layouts(data: Bytes, spans: Ints, max_pixels: int) -> Ints:
    """Return the layout of the JPEG in each span, as a row that is all 0 where it declines."""
    layouts = np.zeros((len(spans), END + 1), np.int64)
    for row in range(len(spans)):
        is_plain = _read_layout(data, int(spans[row, 0]), int(spans[row, 1]), layouts[row])
        if not (is_plain and 0 < layouts[row, HEIGHT] * layouts[row, WIDTH] <= max_pixels):
            for column in range(END + 1):
                layouts[row, column] = 0
    return layouts


def tile_size(layout: Ints) -> tuple[int, int]:
    """Return the height and width of a restart interval, or (0, 0) where they form no grid."""
    unit_height, unit_width = int(layout[UNIT_HEIGHT]), int(layout[UNIT_WIDTH])
    per_row = -(-int(layout[WIDTH]) // unit_width)
    interval = int(layout[INTERVAL]) or per_row * -(-int(layout[HEIGHT]) // unit_height)
    if per_row % interval == 0:
        return unit_height, unit_width * interval
    if interval % per_row == 0:
        return unit_height * (interval // per_row), unit_width * per_row
    return 0, 0


def _find_intervals(data: Bytes, layout: Ints, count: int, edges: Ints) -> bool:
    """Fill `edges` with the places of the restart markers, and say if all are there, in order.

    Interval i is `edges[i] + 2` to `edges[i + 1]`. A lost marker would shift all later ones.
    """
    edges[0] = layout[SCAN_AT] - 2
    if count >= len(edges):
        return False
    if find_markers(data, int(layout[SCAN_AT]), int(layout[END]), edges[1 : count + 1]) < count:
        return False
    for number in range(count - 1):
        if data[edges[number + 1] + 1] != _FIRST_RESTART + number % 8:
            return False
    return byte_at(data, edges[count] + 1) == _END_OF_IMAGE


def _bottom(layout: Ints, area: Ints) -> int:
    return min(int(area[2]) + int(layout[UNIT_HEIGHT] > _BLOCK), int(layout[HEIGHT]))


def tiles_needed(layout: Ints, area: Ints, tile: tuple[int, int]) -> tuple[int, int, int, int]:
    """Return the tiles that `area` needs: the start and stop of rows, then of columns."""
    # Subsampled chroma is blended with its neighbours, unless the image is under 5 pixels wide.
    rows, columns = int(layout[UNIT_HEIGHT] > _BLOCK), int(layout[UNIT_WIDTH] > _BLOCK)
    top, width = max(int(area[0]) - rows, 0), int(layout[WIDTH])
    left = max(min(int(area[1]) - columns, width - _BLOCK), 0)
    bottom, right = _bottom(layout, area), min(int(area[3]) + columns, width)
    return top // tile[0], -(-bottom // tile[0]), left // tile[1], -(-right // tile[1])


def finish_piece(
    layout: Ints, area: Ints, tile: tuple[int, int], end: int, out: Bytes, piece: Ints
) -> None:
    """Write a piece's size into its header in `out`, and fill `piece` as `cut_pieces` says."""
    first_row, _, first, stop = tiles_needed(layout, area, tile)
    top, left = first_row * tile[0], first * tile[1]
    height, width = _bottom(layout, area) - top, min(stop * tile[1], int(layout[WIDTH])) - left
    size_at = int(layout[SIZE_AT])
    out[size_at], out[size_at + 1] = height >> 8, height & 0xFF
    out[size_at + 2], out[size_at + 3] = width >> 8, width & 0xFF
    piece[0], piece[1] = layout[START], end
    piece[2], piece[3], piece[4], piece[5] = top, left, height, width


def _cut(data: Bytes, layout: Ints, area: Ints, edges: Ints, out: Bytes, piece: Ints) -> None:
    tile = tile_size(layout)
    if not tile[0]:
        return
    across = -(-int(layout[WIDTH]) // tile[1])
    if not _find_intervals(data, layout, across * -(-int(layout[HEIGHT]) // tile[0]), edges):
        return
    first_row, stop_row, first, stop = tiles_needed(layout, area, tile)
    start, at, count = int(layout[START]), int(layout[SCAN_AT]), 0
    copy(data, start, at, out, start)
    for row in range(first_row, stop_row):
        begin = int(edges[row * across + first]) + 2
        end = int(edges[row * across + stop]) + 2
        copy(data, begin, end, out, at)
        for number in range(row * across + first, row * across + stop):
            out[at + edges[number + 1] + 1 - begin] = _FIRST_RESTART + count % 8
            count += 1
        at += end - begin
    out[at - 1] = _END_OF_IMAGE
    finish_piece(layout, area, tile, at, out, piece)


def cut_pieces(data: Bytes, layouts: Ints, areas: Ints, out: Bytes, pieces: Ints) -> None:
    """Cut from each JPEG a smaller one, a piece, that holds its area.

    Each piece is written into `out` where its source is in `data`. An area is top, left, bottom and
    right.

    Unless it declines, it fills each row of `pieces` that is all 0: with the piece's start and end,
    and its top, left, height and width.
    """
    longest = 0
    for row in range(len(layouts)):
        longest = max(longest, layouts[row, END] - layouts[row, START])
    edges = np.empty(longest // 2 + 2, np.int64)
    for row in range(len(layouts)):
        if layouts[row, HEIGHT] and not pieces[row, 1]:
            _cut(data, layouts[row], areas[row], edges, out, pieces[row])
