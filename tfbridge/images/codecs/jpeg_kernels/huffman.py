"""The tables through which Huffman codes are read, built from those that a JPEG stores.

A coefficient is a code, for its run of zeros and its number of bits, and then those bits. Once the
code and the first of the bits are known, the value is all its bits, read as a number, plus a
constant. So one lookup of `WINDOW` bits gives a *step*, which mostly covers two coefficients.
"""

from __future__ import annotations

import numpy as np
from numpy import int64 as i64
from numpy import uint64 as u64

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper
from tfbridge.images.codecs.jpeg_kernels.header import count_codes

WINDOW = 11
_SHORT = 8

# A table has, in order: a step for each window; the length and the symbol of the code that starts
# each `_SHORT` bits; by length, the first code that is too high, and what turns a code into its
# number; and the stored table from which all that was built.
_SHORT_CODES = 1 << WINDOW
_LIMITS = _SHORT_CODES + (1 << _SHORT)
_OFFSETS, _STORED = _LIMITS + 17, _LIMITS + 34
TABLE_SIZE = _STORED + 16 + 256

# A step's fields, by their lowest bits. It starts with its length. Then come its first
# coefficient's length, the places by which the first and both advance, and their constants.
FIRST_LENGTH, FIRST_ADVANCE, ADVANCE, FIRST_CONSTANT, CONSTANT = 8, 16, 24, 32, 48
END_OF_BLOCK = 128  # An advance that no coefficients add up to.
_UNKNOWN = 64 << FIRST_ADVANCE  # It seems to leave the block, so it is looked at more closely.


@helper(inline=True)
def next_code(table: Ints, word: u64) -> tuple[int, int]:
    """The length and the symbol of the code at the top of `word`. The length is 0 if none is."""
    entry = table[u64(_SHORT_CODES) + (word >> u64(64 - _SHORT))]
    if entry:
        return entry & 0xFF, entry >> 8
    for length in range(_SHORT + 1, 17):
        code = i64(word >> u64(64 - length))
        if code < table[_LIMITS + length]:
            return length, table[u64(_STORED + 16 + code - table[_OFFSETS + length])]
    return 0, 0


@helper(inline=True)
def single_step(length: int, symbol: int, word: u64) -> int:
    """The step for just the coefficient at the top of `word`, whose code is known."""
    size, run, code = symbol & 15, (symbol >> 4) + 1, int(i64(word >> u64(63 - length)))
    # A value whose first bit is clear stands for a negative one.
    constant = -(code >> 1 << size) - ((1 << size) - 1) * (~code & 1) & 0xFFFF
    advance = run if size or run == 16 else END_OF_BLOCK
    first = length + size << FIRST_LENGTH | run << FIRST_ADVANCE | constant << FIRST_CONSTANT
    return length + size | first | advance << ADVANCE | constant << CONSTANT


@helper()
def _fill(table: Ints, start: int, count: int, value: int) -> None:
    entries = table[start : start + count]
    for index in range(len(entries)):
        entries[index] = value


@helper()
def _build_codes(table: Ints) -> bool:
    _fill(table, _SHORT_CODES, 1 << _SHORT, 0)
    code = number = 0
    for length in range(1, 17):
        count = table[_STORED + length - 1]
        if code + count >= 1 << length:
            return False
        table[_OFFSETS + length], table[_LIMITS + length] = code - number, code + count
        for own in range(count if length <= _SHORT else 0):
            entry, spare = length | table[_STORED + 16 + number + own] << 8, _SHORT - length
            _fill(table, _SHORT_CODES + (code + own << spare), 1 << spare, entry)
        code, number = code + count << 1, number + count
    return True


@helper()
def _follow(singles: Ints, window: int, spare: int, table: Ints) -> None:
    """Add a second coefficient, where it is known, to the steps that start with `window`.

    Their first is whole, and leaves `spare` bits.
    """
    first, bits = table[window], window >> spare
    kept = first & ~(0xFFFF << CONSTANT)
    steps, seconds = table[window : window + (1 << spare)], singles[1 << spare : 2 << spare]
    for index in range(len(steps)):
        second = seconds[index]
        constant = (second >> CONSTANT) - (bits << (second & 63))
        both = kept + (second & (0xFF | 0xFF << ADVANCE)) | constant << CONSTANT
        steps[index] = first if second == _UNKNOWN else both


@helper()
def _build_steps(table: Ints, singles: Ints) -> None:
    """`singles` gets the single steps for windows of every width, those of w bits at 2 ** w."""
    _fill(singles, 0, 2 << WINDOW, _UNKNOWN)
    for length in range(1, WINDOW + 1):
        first = 2 * table[_LIMITS + length - 1] if length > 1 else 0
        for code in range(first, table[_LIMITS + length]):
            symbol = table[_STORED + 16 + code - table[_OFFSETS + length]]
            signs = int(symbol & 15 > 0)
            for sign in range(1 + signs):
                known, used = code << signs | sign, length + signs
                step = single_step(length, symbol, u64(known) << u64(64 - used))
                for spare in range(WINDOW - used + 1):
                    _fill(singles, (1 << used) + known << spare, 1 << spare, step)
    for window in range(1 << WINDOW):
        table[window] = singles[(1 << WINDOW) + window]
    window = 0
    while window < 1 << WINDOW:
        step = table[window]
        spare = max(WINDOW - (step & 63), 0) if step != _UNKNOWN else 0
        if spare and step >> ADVANCE & 0xFF != END_OF_BLOCK:
            _follow(singles, window, spare, table)
        window += 1 << spare


@helper(allocates=True)
def build_table(data: Bytes, at: int, is_dc: bool, table: Ints) -> bool:
    """Make `table` that of the codes stored at `at`, and return whether they are valid.

    It keeps what it has if that is the same, as it is for most files from one source.
    """
    stored, differences, largest = data[at : at + 16 + count_codes(data, at)], 0, 0
    for index in range(len(stored)):
        differences |= table[_STORED + index] ^ stored[index]
        table[_STORED + index] = stored[index]
        largest = max(largest, stored[index] if index >= 16 else 0)
    if not differences:
        return True
    if (is_dc and largest > 15) or not _build_codes(table):
        table[_STORED] = -1
        return False
    if not is_dc:
        _build_steps(table, np.empty(2 << WINDOW, np.int64))
    return True
