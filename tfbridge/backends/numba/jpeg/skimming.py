"""Cutting a piece from a JPEG that has no restart markers.

Stepping over a block takes a fraction of the time that decoding it does. So the needed run of
each row is found by stepping, and the runs' bits are joined into a JPEG of their own. A DC is
stored as the difference from the one before, so the first of each run is written anew. No
coefficient changes, and so no pixel does.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64 as u64

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.jpeg_layout import (
    END,
    INTERVAL,
    SCAN,
    SCAN_AT,
    SIZE_AT,
    START,
    TABLES,
    UNIT_HEIGHT,
    UNIT_WIDTH,
    WIDTH,
    byte_at,
    copy,
    finish_piece,
    tiles_needed,
    word_at,
)
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.jpeg import huffman
from tfbridge.backends.numba.jpeg.huffman import AC_TABLE, COMPONENT, DC_TABLE, Words
from tfbridge.backends.numba.primitives.bits import copy_bits, peek, put, stuff, unstuff

_checked = helper(boundscheck=True)

# Otherwise it is quicker to decode all rows down to the last that is needed.
_MAX_SHARE, _MIN_SCAN_BYTES = 0.75, 4096
_DC_WIDTHS = 12
_MAX_ADDED_BYTES = 4 * (4 + 17 + 256 + _DC_WIDTHS)


@_checked
def _find_tables(data: Bytes, layout: Ints, places: Ints) -> int:
    """Note where each table's counts are. Returns where the scan's own header starts, or 0."""
    for number in range(len(places)):
        places[number] = 0
    position = int(layout[START]) + 2
    while data[position + 1] != SCAN:
        at, end = position + 4, position + 2 + word_at(data, position + 2)
        while data[position + 1] == TABLES and at < end:
            name, count = byte_at(data, at), 0
            for length in range(min(16, end - at - 1)):
                count += byte_at(data, at + 1 + length)
            if name & 0xEC or count > 256 or at + 17 + count > end:
                return 0
            places[name >> 2 | name & 3] = at + 1
            at += 17 + count
        position = end
    return position


@_checked
def _list_blocks(data: Bytes, layout: Ints, scan_header: int, blocks: Ints) -> int:
    """Fill a row for each block of a unit. Returns their number, or 0."""
    components, count = byte_at(data, layout[SIZE_AT] + 4), 0
    for component in range(components):
        in_frame, in_scan = layout[SIZE_AT] + 5 + 3 * component, scan_header + 5 + 2 * component
        sampling, names = byte_at(data, in_frame + 1), byte_at(data, in_scan + 1)
        own = (sampling >> 4) * (sampling & 15) if components > 1 else 1
        if data[in_frame] != data[in_scan] or names & 0xCC or not 0 < own <= len(blocks) - count:
            return 0
        for block in range(count, count + own):
            blocks[block, COMPONENT] = component
            blocks[block, DC_TABLE], blocks[block, AC_TABLE] = names >> 4, 4 + (names & 3)
        count += own
    return count


@_checked
def _write_dc_table(data: Bytes, place: int, name: int, table: Words, out: Bytes, at: int) -> int:
    """Write a DC table that has a code for every width. Returns its end in `out`, or 0.

    A table fitted to the image may lack widths that we need. Codes of 16 bits move no other.
    """
    count = 0
    for length in range(16):
        count += byte_at(data, place + length)
    copy(data, place, place + 16 + count, out, at + 5)
    end = at + 21 + count
    for width in range(_DC_WIDTHS):
        if huffman.code_of(table, width)[0] == 0:
            out[end], end = width, end + 1
            out[at + 20] += 1
    out[at], out[at + 1], out[at + 4] = 0xFF, TABLES, name
    out[at + 2], out[at + 3] = end - at - 2 >> 8, end - at - 2 & 0xFF
    is_sound = count <= 16 and huffman.build_codes(out, at + 5, table)
    return end if is_sound else 0


@_checked
def _write_header(
    data: Bytes, layout: Ints, scan_header: int, places: Ints, scan: Any, out: Bytes
) -> int:
    """Write the piece's header, and build the tables in use. Returns the header's end, or 0."""
    _, _, blocks, tables = scan
    copy(data, layout[START], scan_header, out, layout[START])
    at, built = scan_header, 0
    for block in range(len(blocks)):
        for number in blocks[block, DC_TABLE], blocks[block, AC_TABLE]:
            if built >> number & 1:
                continue
            built |= 1 << number
            if not (places[number] and huffman.build_codes(data, places[number], tables[number])):
                return 0
            if number >= 4:
                huffman.build_steps(tables[number])
                continue
            at = _write_dc_table(data, places[number], number, tables[number], out, at)
            if not at:
                return 0
    copy(data, scan_header, layout[SCAN_AT], out, at)
    return at + int(layout[SCAN_AT]) - scan_header


@_checked
def _put_dc(table: Words, difference: int, joined: Bytes, at: int) -> int:
    width = 0
    while abs(difference) >> width:
        width += 1
    length, code = huffman.code_of(table, width)
    if length == 0 or width >= _DC_WIDTHS:
        return -1
    value = difference if difference >= 0 else difference + (1 << width) - 1
    put(joined, at, u64(code << width | value) << u64(64 - length - width))
    return at + length + width


@_checked
def _join_runs(scan: Any, per_row: int, tiles: Any, levels: Ints, joined: Bytes) -> int:
    """Copy the needed run of each row into `joined`. Returns the number of bits there, or -1.

    `levels[0]` follows each component's DC in the source, and `levels[1]` the one that the decoder
    will see.
    """
    bits, _, blocks, tables = scan
    first_row, stop_row, first, stop = tiles
    position = at = 0
    gap = first_row * per_row + first
    for _ in range(first_row, stop_row):
        position = huffman.skip_blocks(scan, position, 0, gap * len(blocks), levels[0])
        for block in range(len(blocks)):
            end = huffman.skip_blocks(scan, position, block, 1, levels[0])
            if end < 0 or at + 2 * 8 * huffman.OVERRUN > 8 * len(joined):
                return -1
            component, table = blocks[block, COMPONENT], tables[blocks[block, DC_TABLE]]
            at = _put_dc(table, levels[0, component] - levels[1, component], joined, at)
            if at < 0:
                return -1
            levels[1, component] = levels[0, component]
            length, width = huffman.next_code(table, peek(bits, position))
            at, position = copy_bits(bits, position + length + width, end, joined, at), end
        end = huffman.skip_blocks(scan, position, 0, (stop - first - 1) * len(blocks), levels[0])
        if end < 0 or at + end - position + 8 * huffman.OVERRUN > 8 * len(joined):
            return -1
        at, position = copy_bits(bits, position, end, joined, at), end
        for component in range(levels.shape[1]):
            levels[1, component] = levels[0, component]
        gap = per_row - (stop - first)
    put(joined, at, ~u64(0))  # The last byte is filled with ones.
    return at


def skim_pieces(data: Bytes, layouts: Ints, areas: Ints, out: Bytes, pieces: Ints) -> None:
    """Cut pieces as `jpeg_layout.cut_pieces` does, where skimming is possible and pays."""
    longest = 0
    for row in range(len(layouts)):
        longest = max(longest, layouts[row, END] - layouts[row, SCAN_AT])
    bits = np.empty(longest + 2 * huffman.OVERRUN, np.uint8)
    joined = np.empty(len(bits), np.uint8)
    tables = np.empty((huffman.NUM_TABLES, huffman.TABLE_SIZE), np.uint32)
    places, blocks = np.empty(len(tables), np.int64), np.empty((huffman.MAX_BLOCKS, 3), np.int64)
    for row in range(len(layouts)):
        layout = layouts[row]
        if layout[INTERVAL] or layout[END] - layout[SCAN_AT] < _MIN_SCAN_BYTES + _MAX_ADDED_BYTES:
            continue
        unit, per_row = (
            (layout[UNIT_HEIGHT], layout[UNIT_WIDTH]),
            -(-layout[WIDTH] // layout[UNIT_WIDTH]),
        )
        tiles = tiles_needed(layout, areas[row], unit)
        if (tiles[1] - tiles[0]) * (tiles[3] - tiles[2]) > _MAX_SHARE * tiles[1] * per_row:
            continue
        scan_header = _find_tables(data, layout, places)
        num_blocks = _list_blocks(data, layout, scan_header, blocks) if scan_header else 0
        size = unstuff(data, layout[SCAN_AT], layout[END], bits) if num_blocks else 0
        scan = bits, size, blocks[:num_blocks], tables
        at = _write_header(data, layout, scan_header, places, scan, out) if size else 0
        count = _join_runs(scan, per_row, tiles, np.zeros((2, 3), np.int64), joined) if at else -1
        end = stuff(joined, count + 7 >> 3, out, at, layout[END]) if count > 0 else 0
        if end:
            finish_piece(layout, areas[row], unit, end, out, pieces[row])
