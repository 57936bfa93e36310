"""The lookup tables for entropy decoding, built from the Huffman tables that a JPEG stores.

An AC coefficient is stored as a Huffman code and then some value bits. The code's symbol has the
number of zeros before the coefficient, and the number of value bits. Once the code and the first
value bit, which is the sign, are known, the coefficient is all its bits, code included, read as one
number, plus a constant.

So a lookup of the next `WINDOW` bits can decode a coefficient that is longer than the window. It
gives a *step*: a 64-bit number that says how to decode the next one or, mostly, two coefficients.

Blocks that are only skipped need no values, so they have a smaller table of *skips*: each says how
to pass all the coefficients whose codes lie in the next `SKIP_WINDOW` bits.

A `word` always has the next bits of the scan at its top.
"""

from __future__ import annotations

import numpy as np
from numpy import int64 as i64
from numpy import uint64 as u64
from numpy.typing import NDArray

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.bits import count_ones
from tfbridge.backends.numba.primitives.vectors import bits_of, load_wide
from tfbridge.images.codecs.jpeg_kernels.header import MAX_CODE_BITS, MAX_CODES, count_codes

WINDOW = 10
DC_WINDOW = 8
SKIP_WINDOW = 12

# A table is one array. It starts with a step for each window, and these are its other parts:
# - for each length from 1, the first 16 bits that start no code so short;
_BOUNDS = 1 << WINDOW
# - by length, the first code that is too high to be one;
_LIMITS = _BOUNDS + MAX_CODE_BITS
# - by length, what to subtract from a code to get its symbol's index;
_OFFSETS = _LIMITS + MAX_CODE_BITS + 1
# - the table as the file has it: the number of codes of each length, and then the symbols.
_STORED = _OFFSETS + MAX_CODE_BITS + 1
_SYMBOLS = _STORED + MAX_CODE_BITS
_BYTES = _SYMBOLS + MAX_CODES
# The rest is bytes, because the next lookup waits for a length, and a byte loads a cycle sooner.
# These are their indexes in a view of that type:
# - the number of bits that each step takes;
STEP_LENGTHS = 8 * _BYTES
# - the same for each skip;
SKIP_LENGTHS = STEP_LENGTHS + (1 << WINDOW)
# - how far each skip goes in zigzag order, or `END_OF_BLOCK` more if the block ends.
SKIP_ADVANCES = SKIP_LENGTHS + (1 << SKIP_WINDOW)
TABLE_SIZE = (SKIP_ADVANCES + (1 << SKIP_WINDOW)) // 8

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

# While it is built, a skip is a uint16: its length and, from this bit on, its advance.
_SKIP_ADVANCE = 6
_SKIP_END_OF_BLOCK = 512  # Added to that if the block ends. No window's coefficients go so far.
_OUTSIDE_BLOCK = 64  # The advance of an unknown skip, which sends the reader to its slow path.


@helper(inline=True)
def read_code(table: Ints, word: u64) -> tuple[int, int]:
    """Return the length and the symbol of the code at the top of `word`, or a length of 0."""
    # One comparison with all the bounds, because a search would branch unpredictably.
    longer_bounds = bits_of(load_wide(table, i64(_BOUNDS)) > i64(word >> u64(64 - MAX_CODE_BITS)))
    if not longer_bounds:
        return 0, 0
    length = MAX_CODE_BITS + 1 - count_ones(longer_bounds)
    code = i64(word >> u64(64 - length))
    return length, table[u64(_SYMBOLS + code - table[u64(_OFFSETS + length)])]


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
    first_code = first_symbol = 0
    for length in range(1, MAX_CODE_BITS + 1):
        count = table[_STORED + length - 1]
        if first_code + count >= 1 << length:
            return False
        table[_OFFSETS + length] = first_code - first_symbol
        table[_LIMITS + length] = first_code + count
        table[_BOUNDS + length - 1] = (first_code + count) << (MAX_CODE_BITS - length)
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
    lengths = table.view(np.uint8)[STEP_LENGTHS:]
    for window in range(1 << WINDOW):
        lengths[window] = table[window] & 0xFF


@helper()
def _build_dc_steps(table: Ints) -> None:
    """Fill the steps of a DC table: of one difference each, or 0 if the window lacks its sign."""
    for window in range(1 << DC_WINDOW):
        word = u64(window) << u64(64 - DC_WINDOW)
        length, symbol = read_code(table, word)
        step = make_single_step(length, symbol, word)
        table[window] = step if 0 < length < DC_WINDOW else 0


@helper()
def _build_skips(table: Ints, by_width: NDArray[np.uint16]) -> None:
    """Fill the skips of a table whose code lookups are built.

    `by_width` is scratch memory of zeros. It gets the skips for windows of every width, with those
    of w bits from index 2 ** w on. A skip is that of its first code plus that of the bits after it.
    """
    for width in range(1, SKIP_WINDOW + 1):
        if width == SKIP_WINDOW - 1:  # It could follow only a run of zeros with a code of one bit.
            continue
        for length in range(1, width + 1):
            first_code = 2 * table[_LIMITS + length - 1] if length > 1 else 0
            for code in range(first_code, table[_LIMITS + length]):
                symbol = table[_SYMBOLS + code - table[_OFFSETS + length]]
                advance = (symbol >> 4) + 1
                spare_bits = max(width - length - (symbol & 15), 0)
                if not symbol & 15 and advance != _SIXTEEN_ZEROS:
                    advance = _SKIP_END_OF_BLOCK
                    spare_bits = 0
                first = np.uint16(length + (symbol & 15) + (advance << _SKIP_ADVANCE))
                start = ((1 << length) + code) << (width - length)
                skips = by_width[start : start + (1 << (width - length))]
                _add_repeated(first, by_width[1 << spare_bits : 2 << spare_bits], skips)
    _store_skips(by_width[1 << SKIP_WINDOW :], table.view(np.uint8))


@helper()
def _store_skips(skips: NDArray[np.uint16], table_bytes: Bytes) -> None:
    """Split skips into their lengths and advances. One of 0 is unknown."""
    lengths = table_bytes[SKIP_LENGTHS:]
    advances = table_bytes[SKIP_ADVANCES:]
    for window in range(len(skips)):
        skip = skips[window]
        advance = min((skip >> _SKIP_ADVANCE) & (_SKIP_END_OF_BLOCK - 1), _OUTSIDE_BLOCK)
        ends_block = skip >= _SKIP_END_OF_BLOCK << _SKIP_ADVANCE
        lengths[window] = skip & 63
        advances[window] = advance + END_OF_BLOCK * ends_block if skip else _OUTSIDE_BLOCK


@helper(inline=True)
def _add_repeated(first: np.uint16, rests: NDArray[np.uint16], out: NDArray[np.uint16]) -> None:
    """Fill `out` with `first` plus each of `rests` in turn, over and over."""
    if len(rests) == 1:
        for index in range(len(out)):
            out[index] = first
        return
    for start in range(0, len(out), len(rests)):
        part = out[start:]
        for index in range(len(rests)):
            part[index] = first + rests[index]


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
    if is_dc:
        _build_dc_steps(table)
    else:
        _build_steps(table, np.empty(2 << WINDOW, np.int64))
        _build_skips(table, np.zeros(2 << SKIP_WINDOW, np.uint16))
    return True
