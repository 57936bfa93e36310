"""The lookup tables for entropy decoding, built from the Huffman tables that a JPEG stores.

An AC coefficient is stored as a Huffman code and then some value bits. The code's symbol has the
number of zeros before the coefficient, and the number of value bits. Once the code and the first
value bit, which is the sign, are known, the coefficient is all its bits, code included, read as one
number, plus a constant.

So a lookup of the next `WINDOW` bits can decode a coefficient that is longer than the window. It
gives a *step*: a 64-bit number that says how to decode the next one or, mostly, two coefficients.
A `word` always has the next bits of the scan at its top.
"""

from __future__ import annotations

import numpy as np
from numpy import int64 as i64
from numpy import uint64 as u64

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper
from tfbridge.images.codecs.jpeg_kernels.header import MAX_CODE_BITS, MAX_CODES, count_codes

WINDOW = 11
_SHORT_CODE_BITS = 8

# A table is one array. It starts with a step for each window, and these are its other parts:
# - for each 8 bits, the length and, above it, the symbol of the code that starts them, or 0;
_SHORT_CODES = 1 << WINDOW
# - by length, the first code that is too high to be one;
_LIMITS = _SHORT_CODES + (1 << _SHORT_CODE_BITS)
# - by length, what to subtract from a code to get its symbol's index;
_OFFSETS = _LIMITS + MAX_CODE_BITS + 1
# - the table as the file has it: the number of codes of each length, and then the symbols.
_STORED = _OFFSETS + MAX_CODE_BITS + 1
_SYMBOLS = _STORED + MAX_CODE_BITS
TABLE_SIZE = _SYMBOLS + MAX_CODES

# The fields of a step, by their lowest bits. Its lowest byte is the number of bits that it takes.
# In a step with one coefficient, that one is both the first and the last.
FIRST_LENGTH = 8  # The number of bits up to the end of the first coefficient.
FIRST_ADVANCE = 16  # How far the first coefficient is from the previous one, in zigzag order.
ADVANCE = 24  # How far the last one is, or `END_OF_BLOCK` more if the block ends.
FIRST_CONSTANT = 32  # What to add to the first one's bits, modulo 2 ** 16.
CONSTANT = 48  # What to add to all the step's bits to get the last one, likewise.

END_OF_BLOCK = 128  # An advance that no coefficients add up to.
# The step for a window that ends before the first sign. It seems to leave the block, which sends
# the reader to its slow path.
_UNKNOWN_STEP = 64 << FIRST_ADVANCE
_SIXTEEN_ZEROS = 16  # The advance of the one symbol without value bits that ends no block.
_MAX_DC_BITS = 15


@helper(inline=True)
def read_code(table: Ints, word: u64) -> tuple[int, int]:
    """Return the length and the symbol of the code at the top of `word`, or a length of 0."""
    entry = table[u64(_SHORT_CODES) + (word >> u64(64 - _SHORT_CODE_BITS))]
    if entry:
        return entry & 0xFF, entry >> 8
    for length in range(_SHORT_CODE_BITS + 1, MAX_CODE_BITS + 1):
        code = i64(word >> u64(64 - length))
        if code < table[_LIMITS + length]:
            return length, table[u64(_SYMBOLS + code - table[_OFFSETS + length])]
    return 0, 0


@helper(inline=True)
def make_single_step(code_length: int, symbol: int, word: u64) -> int:
    """Return the step for just the coefficient at the top of `word`, whose code is known."""
    value_length = symbol & 15
    distance = (symbol >> 4) + 1
    code_and_sign = int(i64(word >> u64(63 - code_length)))
    # The constant takes away the code. A value whose first bit is clear stands for a negative one.
    code_part = (code_and_sign >> 1) << value_length
    is_negative = ~code_and_sign & 1
    constant = (-code_part - ((1 << value_length) - 1) * is_negative) & 0xFFFF
    advance = distance if value_length or distance == _SIXTEEN_ZEROS else END_OF_BLOCK
    length = code_length + value_length
    first = (length << FIRST_LENGTH) | (distance << FIRST_ADVANCE) | (constant << FIRST_CONSTANT)
    return length | first | (advance << ADVANCE) | (constant << CONSTANT)


@helper()
def _fill(table: Ints, start: int, count: int, value: int) -> None:
    entries = table[start : start + count]
    for index in range(len(entries)):
        entries[index] = value


@helper()
def _build_code_lookups(table: Ints) -> bool:
    """Fill the parts of a table that `read_code` uses, and return whether the counts are valid.

    The codes are canonical: those of one length are consecutive, and follow the shorter ones.
    """
    _fill(table, _SHORT_CODES, 1 << _SHORT_CODE_BITS, 0)
    first_code = first_symbol = 0
    for length in range(1, MAX_CODE_BITS + 1):
        count = table[_STORED + length - 1]
        if first_code + count >= 1 << length:
            return False
        table[_OFFSETS + length] = first_code - first_symbol
        table[_LIMITS + length] = first_code + count
        for i in range(count if length <= _SHORT_CODE_BITS else 0):
            entry = length | (table[_SYMBOLS + first_symbol + i] << 8)
            spare_bits = _SHORT_CODE_BITS - length
            _fill(table, _SHORT_CODES + ((first_code + i) << spare_bits), 1 << spare_bits, entry)
        first_code = (first_code + count) << 1
        first_symbol += count
    return True


@helper()
def _add_second_coefficients(single_steps: Ints, window: int, spare_bits: int, table: Ints) -> None:
    """Add a second coefficient, where it is known, to the steps that start as `window` does.

    Their first coefficient is whole, and leaves `spare_bits` of the window.
    """
    first = table[window]
    first_bits = window >> spare_bits
    without_constant = first & ~(0xFFFF << CONSTANT)
    steps = table[window : window + (1 << spare_bits)]
    seconds = single_steps[1 << spare_bits : 2 << spare_bits]
    for index in range(len(steps)):
        second = seconds[index]
        # The reader adds this to all the step's bits, so it takes away the first coefficient's too.
        constant = (second >> CONSTANT) - (first_bits << (second & 63))
        length_and_advance = second & (0xFF | (0xFF << ADVANCE))
        both = (without_constant + length_and_advance) | (constant << CONSTANT)
        steps[index] = first if second == _UNKNOWN_STEP else both


@helper()
def _build_steps(table: Ints, single_steps: Ints) -> None:
    """Fill the steps of a table whose code lookups are built.

    `single_steps` is scratch memory. It gets the steps of one coefficient for windows of every
    width, with those of w bits from index 2 ** w on.
    """
    _fill(single_steps, 0, 2 << WINDOW, _UNKNOWN_STEP)
    for length in range(1, WINDOW + 1):
        first_code = 2 * table[_LIMITS + length - 1] if length > 1 else 0
        for code in range(first_code, table[_LIMITS + length]):
            symbol = table[_SYMBOLS + code - table[_OFFSETS + length]]
            sign_length = int((symbol & 15) > 0)
            for sign in range(1 + sign_length):
                prefix = (code << sign_length) | sign
                prefix_length = length + sign_length
                step = make_single_step(length, symbol, u64(prefix) << u64(64 - prefix_length))
                for spare_bits in range(WINDOW - prefix_length + 1):
                    start = ((1 << prefix_length) + prefix) << spare_bits
                    _fill(single_steps, start, 1 << spare_bits, step)

    for window in range(1 << WINDOW):
        table[window] = single_steps[(1 << WINDOW) + window]
    window = 0
    while window < 1 << WINDOW:
        step = table[window]
        spare_bits = max(WINDOW - (step & 63), 0) if step != _UNKNOWN_STEP else 0
        if spare_bits and ((step >> ADVANCE) & 0xFF) != END_OF_BLOCK:
            _add_second_coefficients(single_steps, window, spare_bits, table)
        window += 1 << spare_bits


@helper(allocates=True)
def build_table(data: Bytes, position: int, is_dc: bool, table: Ints) -> bool:
    """Build `table` for the Huffman table at `position`, and return whether that is valid.

    Nothing is built if `table` is for the same codes, as it is for most files from one source.
    """
    stored = data[position : position + MAX_CODE_BITS + count_codes(data, position)]
    differences = 0
    largest_symbol = 0
    for index in range(len(stored)):
        differences |= table[_STORED + index] ^ stored[index]
        table[_STORED + index] = stored[index]
        largest_symbol = max(largest_symbol, stored[index] if index >= MAX_CODE_BITS else 0)
    if not differences:
        return True
    if (is_dc and largest_symbol > _MAX_DC_BITS) or not _build_code_lookups(table):
        table[_STORED] = -1  # No file's table equals that, so this one is not reused.
        return False
    if not is_dc:
        _build_steps(table, np.empty(2 << WINDOW, np.int64))
    return True
