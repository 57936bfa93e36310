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
from tfbridge.backends.numba.primitives.vectors import BYTE_LANES, bits_of, load_bytes, store
from tfbridge.images.codecs.jpeg_kernels.huffman import (
    ADVANCE,
    CONSTANT,
    DC_WINDOW,
    END_OF_BLOCK,
    FIRST_ADVANCE,
    FIRST_CONSTANT,
    FIRST_LENGTH,
    SKIP_ADVANCES,
    SKIP_LENGTHS,
    SKIP_WINDOW,
    STEP_LENGTHS,
    WINDOW,
    make_single_step,
    read_code,
)

Shorts = NDArray[np.int16]

# The columns for each block of an MCU. A table is given by its start. In the output, the
# coefficients of that block of MCU number n start at `OUT_START` + n * `OUT_STRIDE`.
COMPONENT, DC_TABLE, AC_TABLE, OUT_START, OUT_STRIDE = range(5)
BLOCK_COLUMNS = 5
# The fields of a cursor: the number of the next MCU, and its position.
NEXT_MCU, NEXT_POSITION = range(2)

OVERRUN = 64 * 4 + 64  # More than the bytes that one block can read.
_LOOKAHEAD_BYTES = 8  # The bit reader loads up to so many bytes beyond its position.
_DAMAGED = -1
_LAST_COEFFICIENT = 63
_RST0 = 0xD0  # The first of the eight restart markers, which are used in turn.
_EOI = 0xD9


class Scan(NamedTuple):
    """What is needed to decode a scan."""

    data: Bytes  # From `unstuff`, with `OVERRUN` bytes of room after it.
    tables: Ints  # Those of `huffman`, end to end.
    blocks: Ints  # A row for each block of an MCU, end to end.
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
        if position + BYTE_LANES < len(stored):
            chunk = load_bytes(stored, position)
            store(out, size, chunk)
            ff_bytes = bits_of(chunk == 0xFF)
            if not ff_bytes:
                position += BYTE_LANES
                size += BYTE_LANES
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
def _top_bits(word: u64, length: int) -> int:
    """Return the top `length` bits of a word. Only the low six bits of `length` count."""
    return int(i64(word >> u64(-length & 63)))


@helper(inline=True)
def _read_step_slowly(tables: Ints, table: u64, word: u64) -> int:
    """Return the step for just the coefficient atop `word`, or 0 if no code is there."""
    length, symbol = read_code(tables[table:], word)
    return make_single_step(length, symbol, word) if length else 0


@helper(inline=True)
def _read_dc_step(tables: Ints, table: u64, word: u64) -> int:
    """Return the step for the DC difference atop `word`, or 0 if no code is there."""
    step = int(tables[table + (word >> u64(64 - DC_WINDOW))])
    return step if step else _read_step_slowly(tables, table, word)


@helper(inline=True)
def _last_value(word: u64, step: int) -> int:
    """Return the last coefficient of a step, in the low 16 bits."""
    return _top_bits(word, step) + (step >> CONSTANT)


@helper()
def _skip_mcus(scan: Scan, position: int, end: int, count: int) -> int:
    """Skip `count` MCUs, and return the position after them, or `_DAMAGED`.

    It must still find every code, and add up the DC differences.
    """
    data, tables, blocks, dc_values, _ = scan
    table_bytes = tables.view(np.uint8)
    last_byte = (end >> 3) + _LOOKAHEAD_BYTES
    word, num_bits, next_byte = _seek(data, position)
    for _ in range(count):
        for block in range(0, len(blocks), BLOCK_COLUMNS):
            step = _read_dc_step(tables, u64(blocks[u64(block + DC_TABLE)]), word)
            word, num_bits, next_byte = _refill(data, word, num_bits, next_byte)
            if step == 0 or next_byte > last_byte:
                return _DAMAGED
            dc_values[u64(blocks[u64(block + COMPONENT)])] += _last_value(word, step)
            word <<= u64(step & 63)
            num_bits -= step & 0xFF

            table = u64(blocks[u64(block + AC_TABLE)])
            fields = table_bytes[u64(8) * table :]
            index = 0
            while index < _LAST_COEFFICIENT:
                window = word >> u64(64 - SKIP_WINDOW)
                length = int(i64(fields[window + u64(SKIP_LENGTHS)]))
                next_index = index + int(i64(fields[window + u64(SKIP_ADVANCES)]))
                word, num_bits, next_byte = _refill(data, word, num_bits, next_byte)
                # The skip is unknown, or some of its codes would be the next block's.
                if next_index & ~END_OF_BLOCK >= _LAST_COEFFICIENT:
                    step = _read_step_slowly(tables, table, word)
                    if step == 0:
                        return _DAMAGED
                    length = step & 0xFF
                    next_index = index + ((step >> ADVANCE) & 0xFF)
                index = next_index
                word <<= u64(length & 63)
                num_bits -= length
    new_position = 8 * next_byte - num_bits
    return new_position if new_position <= end else _DAMAGED


@helper()
def _decode_mcus(scan: Scan, position: int, end: int, first: int, count: int, out: Shorts) -> int:
    """Decode `count` MCUs into `out`, as its MCUs from `first` on.

    Return the position after them, or `_DAMAGED`.
    """
    data, tables, blocks, dc_values, offsets = scan
    table_bytes = tables.view(np.uint8)
    last_byte = (end >> 3) + _LOOKAHEAD_BYTES
    word, num_bits, next_byte = _seek(data, position)
    for mcu in range(first, first + count):
        for block in range(0, len(blocks), BLOCK_COLUMNS):
            # Enough bits are always left to look up a step while more are loaded.
            step = _read_dc_step(tables, u64(blocks[u64(block + DC_TABLE)]), word)
            word, num_bits, next_byte = _refill(data, word, num_bits, next_byte)
            if step == 0 or next_byte > last_byte:
                return _DAMAGED
            component = u64(blocks[u64(block + COMPONENT)])
            dc_values[component] += _last_value(word, step)
            word <<= u64(step & 63)
            num_bits -= step & 0xFF

            table = u64(blocks[u64(block + AC_TABLE)])
            start = u64(blocks[u64(block + OUT_START)] + mcu * blocks[u64(block + OUT_STRIDE)])
            index = 0  # That of the latest coefficient, in zigzag order.
            lengths = table_bytes[u64(8) * table + u64(STEP_LENGTHS) :]
            step = tables[table + (word >> u64(64 - WINDOW))]
            length = int(i64(lengths[word >> u64(64 - WINDOW)]))
            word, num_bits, next_byte = _refill(data, word, num_bits, next_byte)
            while index < _LAST_COEFFICIENT:
                first_index = index + ((step >> FIRST_ADVANCE) & 0xFF)
                # The step is unknown, or its second code would be the next block's.
                if first_index >= _LAST_COEFFICIENT:
                    step = _read_step_slowly(tables, table, word)
                    if step == 0:
                        return _DAMAGED
                    first_index = index + ((step >> FIRST_ADVANCE) & 0xFF)
                    length = step & 0xFF
                index += (step >> ADVANCE) & 0xFF
                # Storing as int16 drops the fields above each constant.
                first_value = _top_bits(word, step >> FIRST_LENGTH) + (step >> FIRST_CONSTANT)
                last_value = _last_value(word, step)
                word <<= u64(length & 63)
                num_bits -= length
                # The next step is looked up before the stores, as all else waits for it.
                length = int(i64(lengths[word >> u64(64 - WINDOW)]))
                step = tables[table + (word >> u64(64 - WINDOW))]
                word, num_bits, next_byte = _refill(data, word, num_bits, next_byte)
                first_offset = offsets[u64(first_index)]
                last_offset = offsets[u64(index)]
                out[start + first_offset] = first_value
                out[start + last_offset] = last_value
            # One comparison for 64 <= index < END_OF_BLOCK: a coefficient was outside the block.
            if u64(index - 64) < u64(END_OF_BLOCK - 64):
                return _DAMAGED
            # Last, because whatever has an index past 63 is written here too.
            out[start] = dc_values[component]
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
