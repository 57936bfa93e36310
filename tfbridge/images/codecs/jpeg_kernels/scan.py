"""Reading a scan's coefficients: those of the units that are needed, and stepping over the rest.

Positions count bits in a copy of the scan, which has neither markers nor stuffed zeros.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import int64 as i64
from numpy import uint64 as u64
from numpy.typing import NDArray

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.bits import load, trailing_zeros
from tfbridge.backends.numba.primitives.vectors import WIDE, bits_of, load_wide, store
from tfbridge.images.codecs.jpeg_kernels.huffman import (
    ADVANCE,
    CONSTANT,
    END_OF_BLOCK,
    FIRST_ADVANCE,
    FIRST_CONSTANT,
    FIRST_LENGTH,
    WINDOW,
    next_code,
    single_step,
)

Shorts = NDArray[np.int16]

# The columns for each block of a unit. Its coefficients go to `FIRST`, plus `STEP` for each unit.
COMPONENT, DC_TABLE, AC_TABLE, FIRST, STEP = range(5)
OVERRUN = 64 * 4 + 64  # More than the bytes that one block can read.
DAMAGED = -1
_FIRST_RESTART, _END_OF_IMAGE = 0xD0, 0xD9


@helper()
def unstuff(scan: Bytes, bits: Bytes, starts: Ints) -> bool:
    """Copy a scan into `bits`, and note where each restart interval starts and the last one ends.

    Returns whether the markers are just those expected. A lost one would shift all later units.
    """
    at = size = found = starts[0] = 0
    while at + 1 < len(scan):
        if at + WIDE < len(scan):
            chunk = load_wide(scan, at)
            store(bits, size, chunk)
            marks = bits_of(chunk == 0xFF)
            if not marks:
                at, size = at + WIDE, size + WIDE
                continue
            at, size = at + trailing_zeros(marks), size + trailing_zeros(marks)
        elif scan[at] != 0xFF:
            bits[size] = scan[at]
            at, size = at + 1, size + 1
            continue
        bits[u64(size)], marker, at = 0xFF, scan[u64(at + 1)], at + 2
        if marker == 0:
            size += 1
            continue
        found += 1
        starts[u64(found)] = 8 * size
        if found == len(starts) - 1:
            return bool(marker == _END_OF_IMAGE)
        if marker != _FIRST_RESTART + (found - 1 & 7):
            break
    return False


@helper(inline=True)
def _refilled(bits: Bytes, word: u64, held: int, at: int) -> tuple[u64, int, int]:
    """Top up the `held` bits of `word` from byte `at`, to 56 or more, without a branch."""
    return word | load(bits, at) >> u64(held & 63), held | 56, at + (~held >> 3 & 7)


@helper(inline=True)
def _start(bits: Bytes, position: int) -> tuple[u64, int, int]:
    word, held, at = _refilled(bits, u64(0), 0, position >> 3)
    return word << u64(position & 7), held - (position & 7), at


@helper(inline=True)
def _difference(table: Ints, word: u64) -> tuple[int, int]:
    """The length and the value of the DC difference at the top of `word`, or a length of 0."""
    length, size = next_code(table, word)
    value = int(i64(word << u64(length) >> u64(1) >> u64(63 - size)))
    return length + size, value - ((1 << size) - 1) * int(value < 1 << size >> 1)


@helper(inline=True)
def _top(word: u64, length: int) -> int:
    return int(i64(word >> u64(-length & 63)))


@helper()
def _skip_units(scan: Any, position: int, end: int, count: int) -> int:
    """Step over `count` units, and return the position after them, or `DAMAGED`."""
    bits, tables, blocks, levels, _ = scan
    word, held, at = _start(bits, position)
    for _ in range(count):
        for block in range(len(blocks)):
            word, held, at = _refilled(bits, word, held, at)
            length, difference = _difference(tables[u64(blocks[block, DC_TABLE])], word)
            if length == 0 or 8 * at - held > end:
                return DAMAGED
            levels[u64(blocks[block, COMPONENT])] += difference
            word, held = word << u64(length), held - length

            table, last = tables[u64(blocks[block, AC_TABLE])], 0
            while last < 63:
                step = table[word >> u64(64 - WINDOW)]
                word, held, at = _refilled(bits, word, held, at)
                if last + (step >> FIRST_ADVANCE & 0xFF) >= 63:
                    length, symbol = next_code(table, word)
                    if length == 0:
                        return DAMAGED
                    step = single_step(length, symbol, word)
                last += step >> ADVANCE & 0xFF
                word, held = word << u64(step & 63), held - (step & 0xFF)
    return 8 * at - held if 8 * at - held <= end else DAMAGED


@helper()
def _read_units(scan: Any, position: int, end: int, first: int, count: int, out: Shorts) -> int:
    """As `_skip_units`, but write the coefficients into `out`, as its units from `first` on."""
    bits, tables, blocks, levels, places = scan
    word, held, at = _start(bits, position)
    for unit in range(first, first + count):
        for block in range(len(blocks)):
            word, held, at = _refilled(bits, word, held, at)
            length, difference = _difference(tables[u64(blocks[block, DC_TABLE])], word)
            if length == 0 or 8 * at - held > end:
                return DAMAGED
            levels[u64(blocks[block, COMPONENT])] += difference
            word, held = word << u64(length), held - length

            table, last = tables[u64(blocks[block, AC_TABLE])], 0
            own = out[u64(blocks[block, FIRST] + unit * blocks[block, STEP]) :]
            while last < 63:
                # Enough bits are left to look up the step while more are loaded.
                step = table[word >> u64(64 - WINDOW)]
                word, held, at = _refilled(bits, word, held, at)
                middle = last + (step >> FIRST_ADVANCE & 0xFF)
                if middle >= 63:  # A second code would be the next block's.
                    length, symbol = next_code(table, word)
                    if length == 0:
                        return DAMAGED
                    step, middle = single_step(length, symbol, word), last + (symbol >> 4) + 1
                last += step >> ADVANCE & 0xFF
                own[places[u64(middle)]] = _top(word, step >> FIRST_LENGTH) + (
                    step >> FIRST_CONSTANT
                )
                own[places[u64(last)]] = _top(word, step) + (step >> CONSTANT)
                word, held = word << u64(step & 63), held - (step & 0xFF)
            if u64(last - 64) < u64(END_OF_BLOCK - 64):
                return DAMAGED
            own[0] = levels[u64(blocks[block, COMPONENT])]  # Last, as places past 63 lead here.
    return 8 * at - held if 8 * at - held <= end else DAMAGED


@helper()
def read_run(
    scan: Any, starts: Ints, interval: int, cursor: Ints, first: int, count: int, out: Shorts
) -> bool:
    """Write the coefficients of `count` units from `first` on into `out`, which is all zeros.

    `cursor` has the number and the position of the next unit, which is not after `first`. Returns
    whether the data was sound.
    """
    levels, unit, position, number, done = scan[3], cursor[0], cursor[1], first // interval, 0
    while done < count:
        if unit <= number * interval:
            unit, position = number * interval, starts[number]
            levels[0] = levels[1] = levels[2] = 0
        if unit < first:
            unit, position = first, _skip_units(scan, position, starts[number + 1], first - unit)
        own = min((number + 1) * interval - unit, count - done)
        if position != DAMAGED:
            position = _read_units(scan, position, starts[number + 1], done, own, out)
        if position == DAMAGED:
            return False
        unit, done, number = unit + own, done + own, number + 1
    cursor[0], cursor[1] = unit, position
    return True
