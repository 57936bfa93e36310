"""Entropy decoding: reading the coefficients of the MCUs that are needed, and skipping the rest.

An MCU (minimum coded unit) is a few blocks. A block is the difference of its DC coefficient from
the component's previous one, and then its AC coefficients in zigzag order. Those are read by the
*steps* that `huffman` defines. Restart markers split the scan into intervals that can each be read
alone, so the intervals before the first needed MCU cost nothing.

Positions count bits in a copy of the scan that has neither markers nor stuffed zeros. The bit
reader is three variables: `word` has the next bits at its top, `num_bits` says how many of them are
valid, and `next_byte` is where it loads more. So its position is `8 * next_byte - num_bits`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import int64 as i64
from numpy import uint64 as u64
from numpy.typing import NDArray

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.bits import load_big_endian, trailing_zeros
from tfbridge.backends.numba.primitives.vectors import WIDE, bits_of, load_wide, store
from tfbridge.images.codecs.jpeg_kernels.huffman import (
    ADVANCE,
    CONSTANT,
    END_OF_BLOCK,
    FIRST_ADVANCE,
    FIRST_CONSTANT,
    FIRST_LENGTH,
    WINDOW,
    make_single_step,
    read_code,
)

Shorts = NDArray[np.int16]

# The columns for each block of an MCU. In the output, the coefficients of that block of MCU number
# n start at `OUT_START` + n * `OUT_STRIDE`.
COMPONENT, DC_TABLE, AC_TABLE, OUT_START, OUT_STRIDE = range(5)
BLOCK_COLUMNS = 5
# The fields of a cursor: the number of the next MCU, and its position.
NEXT_MCU, NEXT_POSITION = range(2)

OVERRUN = 64 * 4 + 64  # More than the bytes that one block can read.
_DAMAGED = -1
_LAST_COEFFICIENT = 63
_RST0 = 0xD0  # The first of the eight restart markers, which are used in turn.
_EOI = 0xD9


class Scan(NamedTuple):
    """What is needed to decode a scan."""

    data: Bytes  # From `unstuff`, with `OVERRUN` bytes of room after it.
    tables: Ints  # A row for each of `huffman`'s tables.
    blocks: Ints  # A row for each block of an MCU.
    dc_values: Ints  # Each component's latest DC coefficient.
    offsets: NDArray[np.uint32]  # From a zigzag index to its offset in a block's output, or 0.


@helper()
def unstuff(stored: Bytes, out: Bytes, interval_starts: Ints) -> bool:
    """Copy a scan into `out`, and note where each restart interval starts and the last one ends.

    In a scan, FF is followed by a stuffed zero if it is data, and else by a marker. Return whether
    the markers are just those expected, because a lost one would shift all later MCUs.
    """
    position = size = num_markers = 0
    interval_starts[0] = 0
    while position + 1 < len(stored):
        # Copy up to the next FF.
        if position + WIDE < len(stored):
            chunk = load_wide(stored, position)
            store(out, size, chunk)
            ff_bytes = bits_of(chunk == 0xFF)
            if not ff_bytes:
                position += WIDE
                size += WIDE
                continue
            position += trailing_zeros(ff_bytes)
            size += trailing_zeros(ff_bytes)
        elif stored[position] != 0xFF:
            out[size] = stored[position]
            position += 1
            size += 1
            continue

        marker = stored[u64(position + 1)]
        position += 2
        out[u64(size)] = 0xFF
        if marker == 0:
            size += 1
            continue
        num_markers += 1
        interval_starts[u64(num_markers)] = 8 * size
        if num_markers == len(interval_starts) - 1:
            return bool(marker == _EOI)
        if marker != _RST0 + ((num_markers - 1) & 7):
            break
    return False


@helper(inline=True)
def _refill(data: Bytes, word: u64, num_bits: int, next_byte: int) -> tuple[u64, int, int]:
    """Return the bit reader with whole bytes added, up to 56 bits or more. It has no branch."""
    filled = word | (load_big_endian(data, next_byte) >> u64(num_bits & 63))
    num_bytes = (~num_bits >> 3) & 7  # As many as fit in 63 bits.
    return filled, num_bits | 56, next_byte + num_bytes


@helper(inline=True)
def _seek(data: Bytes, position: int) -> tuple[u64, int, int]:
    """Return a bit reader at this position."""
    word, num_bits, next_byte = _refill(data, u64(0), 0, position >> 3)
    return word << u64(position & 7), num_bits - (position & 7), next_byte


@helper(inline=True)
def _read_dc_difference(table: Ints, word: u64) -> tuple[int, int]:
    """Return the length and the value of the DC difference atop `word`, or a length of 0."""
    code_length, value_length = read_code(table, word)
    # Two shifts to the right, because one of 64 bits would be undefined.
    value = int(i64(((word << u64(code_length)) >> u64(1)) >> u64(63 - value_length)))
    is_negative = int(value < ((1 << value_length) >> 1))  # Its first bit is clear.
    return code_length + value_length, value - ((1 << value_length) - 1) * is_negative


@helper(inline=True)
def _top_bits(word: u64, length: int) -> int:
    """Return the top `length` bits of a word. Only the low six bits of `length` count."""
    return int(i64(word >> u64(-length & 63)))


@helper()
def _skip_mcus(scan: Scan, position: int, end: int, count: int) -> int:
    """Skip `count` MCUs, and return the position after them, or `_DAMAGED`.

    It must still decode every code, and add up the DC differences.
    """
    data, tables, blocks, dc_values, _ = scan
    word, num_bits, next_byte = _seek(data, position)
    for _ in range(count):
        for block in range(len(blocks)):
            word, num_bits, next_byte = _refill(data, word, num_bits, next_byte)
            length, difference = _read_dc_difference(tables[u64(blocks[block, DC_TABLE])], word)
            if length == 0 or 8 * next_byte - num_bits > end:
                return _DAMAGED
            dc_values[u64(blocks[block, COMPONENT])] += difference
            word <<= u64(length)
            num_bits -= length

            table = tables[u64(blocks[block, AC_TABLE])]
            index = 0
            while index < _LAST_COEFFICIENT:
                step = table[word >> u64(64 - WINDOW)]
                word, num_bits, next_byte = _refill(data, word, num_bits, next_byte)
                if index + ((step >> FIRST_ADVANCE) & 0xFF) >= _LAST_COEFFICIENT:
                    length, symbol = read_code(table, word)
                    if length == 0:
                        return _DAMAGED
                    step = make_single_step(length, symbol, word)
                index += (step >> ADVANCE) & 0xFF
                word <<= u64(step & 63)
                num_bits -= step & 0xFF
    new_position = 8 * next_byte - num_bits
    return new_position if new_position <= end else _DAMAGED


@helper()
def _decode_mcus(scan: Scan, position: int, end: int, first: int, count: int, out: Shorts) -> int:
    """Decode `count` MCUs into `out`, as its MCUs from `first` on.

    Return the position after them, or `_DAMAGED`.
    """
    data, tables, blocks, dc_values, offsets = scan
    word, num_bits, next_byte = _seek(data, position)
    for mcu in range(first, first + count):
        for block in range(len(blocks)):
            word, num_bits, next_byte = _refill(data, word, num_bits, next_byte)
            length, difference = _read_dc_difference(tables[u64(blocks[block, DC_TABLE])], word)
            if length == 0 or 8 * next_byte - num_bits > end:
                return _DAMAGED
            dc_values[u64(blocks[block, COMPONENT])] += difference
            word <<= u64(length)
            num_bits -= length

            table = tables[u64(blocks[block, AC_TABLE])]
            index = 0  # That of the latest coefficient, in zigzag order.
            coefficients = out[u64(blocks[block, OUT_START] + mcu * blocks[block, OUT_STRIDE]) :]
            while index < _LAST_COEFFICIENT:
                # Enough bits are left to look up the step while more are loaded.
                step = table[word >> u64(64 - WINDOW)]
                word, num_bits, next_byte = _refill(data, word, num_bits, next_byte)
                first_index = index + ((step >> FIRST_ADVANCE) & 0xFF)
                # The step is unknown, or its second code would be the next block's.
                if first_index >= _LAST_COEFFICIENT:
                    length, symbol = read_code(table, word)
                    if length == 0:
                        return _DAMAGED
                    step = make_single_step(length, symbol, word)
                    first_index = index + (symbol >> 4) + 1
                index += (step >> ADVANCE) & 0xFF
                # Storing as int16 drops the fields above each constant.
                first_value = _top_bits(word, step >> FIRST_LENGTH) + (step >> FIRST_CONSTANT)
                coefficients[offsets[u64(first_index)]] = first_value
                coefficients[offsets[u64(index)]] = _top_bits(word, step) + (step >> CONSTANT)
                word <<= u64(step & 63)
                num_bits -= step & 0xFF
            # One comparison for 64 <= index < END_OF_BLOCK: a coefficient was outside the block.
            if u64(index - 64) < u64(END_OF_BLOCK - 64):
                return _DAMAGED
            # Last, because whatever has an index past 63 is written here too.
            coefficients[0] = dc_values[u64(blocks[block, COMPONENT])]
    new_position = 8 * next_byte - num_bits
    return new_position if new_position <= end else _DAMAGED


@helper()
def read_mcus(
    scan: Scan,
    interval_starts: Ints,
    mcus_per_interval: int,
    cursor: Ints,
    first: int,
    count: int,
    out: Shorts,
) -> bool:
    """Write the coefficients of `count` MCUs from `first` on into `out`, which is all zeros.

    `cursor` must not be after `first`, and is moved past those MCUs. Return False for damaged data.
    """
    dc_values = scan.dc_values
    mcu = cursor[NEXT_MCU]
    position = cursor[NEXT_POSITION]
    interval = first // mcus_per_interval
    num_done = 0
    while num_done < count:
        if mcu <= interval * mcus_per_interval:  # Jump to the interval's start.
            mcu = interval * mcus_per_interval
            position = interval_starts[interval]
            dc_values[0] = dc_values[1] = dc_values[2] = 0
        if mcu < first:
            position = _skip_mcus(scan, position, interval_starts[interval + 1], first - mcu)
            mcu = first
        num_here = min((interval + 1) * mcus_per_interval - mcu, count - num_done)
        if position != _DAMAGED:
            end = interval_starts[interval + 1]
            position = _decode_mcus(scan, position, end, num_done, num_here, out)
        if position == _DAMAGED:
            return False
        mcu += num_here
        num_done += num_here
        interval += 1
    cursor[NEXT_MCU] = mcu
    cursor[NEXT_POSITION] = position
    return True
