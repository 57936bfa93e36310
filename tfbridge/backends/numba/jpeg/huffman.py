"""Stepping over a JPEG's blocks without decoding them, several codes at a time.

Only each block's length and its first coefficient, the DC, are worked out.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import int64 as i64
from numpy import uint64 as u64
from numpy.typing import NDArray

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.bits import SLACK, load

Words = NDArray[np.uint32]

# The columns for each block of a unit. Tables 0 to 3 are for DCs, and 4 to 7 for the rest.
COMPONENT, DC_TABLE, AC_TABLE = range(3)
NUM_TABLES, MAX_BLOCKS = 8, 10
OVERRUN = 64 * 4 + SLACK  # The bytes that one block can read.

# A table has the code's length and its symbol for each value of the next bits; then for longer
# codes, by length, the first code that is too high and what turns a code into a symbol's number;
# then the symbols; then steps for each window of 0 to `_WINDOW` bits, that of w bits at 2 ** w.
_SHORT, _WINDOW = 10, 11
_LIMITS = 1 << _SHORT
_OFFSETS, _SYMBOLS, _STEPS = _LIMITS + 32, _LIMITS + 64, _LIMITS + 64 + 256
TABLE_SIZE = _STEPS + (2 << _WINDOW)
# A step has its bits, the coefficients that it passes before its last code, and all of those.
_BEFORE, _PASSED = 8, 20
_UNKNOWN = 64 << _PASSED | 64 << _BEFORE


@helper()
def build_codes(data: Bytes, at: int, table: Words) -> bool:
    """Fill `table` from the Huffman table stored at `at`, and return whether its codes are valid.

    That has 16 counts of codes by length, and then their symbols, which the caller has checked.
    """
    for index in range(_LIMITS):
        table[index] = 0
    code = number = 0
    for length in range(1, 17):
        count = int(i64(data[at + length - 1]))
        if code + count >= 1 << length:
            return False
        table[_OFFSETS + length] = code - number
        for _ in range(count):
            symbol = table[_SYMBOLS + number] = data[at + 16 + number]
            if length <= _SHORT:
                entries = table[code << _SHORT - length : code + 1 << _SHORT - length]
                for index in range(len(entries)):
                    entries[index] = length | int(i64(symbol)) << 8
            code, number = code + 1, number + 1
        table[_LIMITS + length] = code
        code <<= 1
    return True


@helper()
def _passed(symbol: int) -> int:
    return (symbol >> 4) + 1 if symbol & 15 or symbol == 0xF0 else 64


@helper()
def _prefix_steps(steps: Words, shorter: Words, first: int, passed: int) -> None:
    """Fill `steps` for one code and its value's bits, followed by whatever is in `shorter`."""
    alone, added = np.uint32(first), np.uint32(first + (passed << _BEFORE))
    for index in range(len(shorter)):
        steps[index] = shorter[index] + added if shorter[index] else alone


@helper()
def build_steps(table: Words) -> None:
    """Add to a table of AC codes the steps that pass several codes at once.

    `build_codes` must have filled the table first.
    """
    for window in range(1, _WINDOW + 1):
        steps, at = table[_STEPS + (1 << window) : _STEPS + (2 << window)], 0
        for length in range(1, window + 1):
            offset = int(i64(table[_OFFSETS + length]))
            for code in range(at >> window - length, table[_LIMITS + length]):
                symbol = int(i64(table[_SYMBOLS + code - offset]))
                size, passed = length + (symbol & 15), _passed(symbol)
                own, left = steps[at : at + (1 << window - length)], window - size
                at += len(own)
                if passed == 64 or left <= 0:
                    for index in range(len(own)):
                        own[index] = size | passed << _PASSED
                    continue
                shorter = table[_STEPS + (1 << left) : _STEPS + (2 << left)]
                for start in range(0, len(own), len(shorter)):
                    _prefix_steps(own[start:], shorter, size | passed << _PASSED, passed)
        for index in range(at, len(steps)):
            steps[index] = _UNKNOWN if window == _WINDOW else 0


@helper()
def next_code(table: Words, word: u64) -> tuple[int, int]:
    """The length and the symbol of the code at the top of `word`. The length is 0 if none is."""
    entry = int(i64(table[word >> u64(64 - _SHORT)]))
    if entry:
        return entry & 0xFF, entry >> 8
    for length in range(_SHORT + 1, 17):
        code = int(i64(word >> u64(64 - length)))
        if code < table[_LIMITS + length]:
            return length, int(i64(table[_SYMBOLS + code - i64(table[_OFFSETS + length])]))
    return 0, 0


@helper()
def code_of(table: Words, symbol: int) -> tuple[int, int]:
    """Return the length and the code of `symbol`, or 0 and 0 if it has none."""
    first = 0
    for length in range(1, 17):
        for code in range(first, table[_LIMITS + length]):
            if table[_SYMBOLS + code - i64(table[_OFFSETS + length])] == symbol:
                return length, code
        first = 2 * int(i64(table[_LIMITS + length]))
    return 0, 0


@helper()
def _refilled(bits: Bytes, word: u64, held: int, at: int) -> tuple[u64, int, int]:
    return word | load(bits, at) >> u64(held), held | 56, at + (63 - held >> 3)


@helper()
def skip_blocks(scan: Any, position: int, first: int, count: int, levels: Ints) -> int:
    """Step over `count` blocks, and return the bit position after them.

    It starts at block `first` of a unit, and adds the DC differences to each component's level. It
    returns -1 if the blocks are damaged or run past the end.
    """
    bits, size, blocks, tables = scan
    if position < 0:
        return -1
    word, held, at = _refilled(bits, u64(0), 0, position >> 3)
    word, held, block = word << u64(position & 7), held - (position & 7), u64(first)
    for _ in range(count):
        if at > size + 8:
            return -1
        word, held, at = _refilled(bits, word, held, at)
        length, width = next_code(tables[u64(blocks[block, DC_TABLE])], word)
        if length == 0 or width > 11:
            return -1
        value = int(i64(word << u64(length) >> u64(1) >> u64(63 - width)))
        # A value whose top bit is clear stands for a negative one.
        value -= ((1 << width) - 1) * int(value < 1 << width >> 1)
        levels[u64(blocks[block, COMPONENT])] += value
        word, held = word << u64(length + width), held - length - width

        table, passed = tables[u64(blocks[block, AC_TABLE])], 1
        while passed < 64:
            # Enough bits are left to look up the step while more are loaded.
            step = int(i64(table[u64(_STEPS + (1 << _WINDOW)) + (word >> u64(64 - _WINDOW))]))
            word, held, at = _refilled(bits, word, held, at)
            if passed + (step >> _BEFORE & 0xFFF) >= 64:  # It would run into the next block.
                length, symbol = next_code(table, word)
                if length == 0:
                    return -1
                step = length + (symbol & 15) | _passed(symbol) << _PASSED
            word, held = word << u64(step & 63), held - (step & 63)
            passed += step >> _PASSED
        block = block + u64(1) if block + u64(1) < u64(len(blocks)) else u64(0)
    return 8 * at - held if 8 * at - held <= 8 * size else -1
