"""libjpeg's fast and accurate inverse DCTs, to the same bits, on several blocks at once.

A vector of int16 is one row of the 8 x 8 blocks that lie side by side, and a tuple of 8 vectors is
those blocks. A pass combines the 8 vectors lane by lane, and so transforms every column. The blocks
are then transposed for a second pass, and transposed back.

libjpeg-turbo computes in 16 bits, and what an overflow gives depends on the processor. So each
transform says whether it came near one, and the decoder then declines the image.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Bytes
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.shuffles import (
    join_halves,
    pair_up,
    transpose_blocks,
    weigh_pairs,
)
from tfbridge.backends.numba.primitives.vectors import (
    WIDE,
    Vector,
    bits_of,
    cast,
    load_wide,
    maximum,
    minimum,
    store,
)
from tfbridge.images.codecs.jpeg_kernels.scan import Shorts

Vectors = tuple[Vector, ...]


def _zigzag_key(cell: tuple[int, ...]) -> tuple[int, int]:
    """Order the cells of a block by diagonal, going down the odd ones and up the even ones."""
    row, column = cell
    diagonal = row + column
    return diagonal, row if diagonal % 2 else column


# The row and the column of each coefficient, in the order in which they are stored.
ZIGZAG_ROWS, ZIGZAG_COLUMNS = np.array(sorted(np.ndindex(8, 8), key=_zigzag_key)).T.copy()
# The fast DCT leaves these factors to dequantisation. They have 14 bits after the point.
_FACTORS = np.where(np.arange(8), np.sqrt(2) * np.cos(np.arange(8) * np.pi / 16), 1)
_SCALES = np.rint(_FACTORS[ZIGZAG_ROWS] * _FACTORS[ZIGZAG_COLUMNS] * (1 << 14)).astype(np.int64)

NUM_MULTIPLIERS = 8 * WIDE  # Those of one component: a vector for each row.

# Adding this to a value that fits in 14 bits leaves the top two bits of an int16 clear.
_RANGE_BIAS = 1 << 13
# The bits after the point that each pass leaves to be dropped, with the DCT's division by 8.
_FAST_SHIFT = 5
_ACCURATE_FIRST_SHIFT = 11
_ACCURATE_SECOND_SHIFT = 18


class Strip(NamedTuple):
    """A row of blocks, by the positions of its parts in memory. Its 8 rows are `stride` apart."""

    coefficients: int
    multipliers: int
    samples: int
    width: int
    stride: int


@helper()
def write_multipliers(quant_table: Bytes, is_fast: bool, out: Shorts) -> None:
    """Write the 8 vectors by which the rows of coefficients are multiplied, to dequantise them."""
    for index in range(64):
        value = np.int64(quant_table[index])
        if is_fast:  # Round to 2 bits after the point.
            value = (value * _SCALES[index] + (1 << 11)) >> 12
        for block in range(0, WIDE, 8):
            out[np.uint64(ZIGZAG_ROWS[index] * WIDE + block + ZIGZAG_COLUMNS[index])] = value


@helper(inline=True)
def multiply_high(values: Vector, factor: int) -> Vector:
    """Return the high half of each lane's product with a 16-bit number."""
    high: Vector = cast((cast(values, np.int32) * factor) >> 16, np.int16)
    return high


@helper(inline=True)
def _multiply_fixed(values: Vector, factor: int) -> Vector:
    """Multiply by `factor` / 256, and round down. The values must fit in 14 bits."""
    return multiply_high(values << 2, factor << 6)


@helper(inline=True)
def _butterfly(even: Vectors, odd: Vectors) -> Vectors:
    """Return a pass's 8 outputs, from the halves that its even and its odd inputs make."""
    even0, even1, even2, even3 = even
    odd0, odd1, odd2, odd3 = odd
    return (
        even0 + odd0,
        even1 + odd1,
        even2 + odd2,
        even3 + odd3,
        even3 - odd3,
        even2 - odd2,
        even1 - odd1,
        even0 - odd0,
    )


@helper(inline=True)
def _fast_pass(rows: Vectors) -> tuple[Vectors, Vector]:
    """Return Arai, Agui and Nakajima's transform, and the `_range_bits` of what it multiplies.

    The factors are those of libjpeg's jidctfst.c, in 256ths: 1.414, 1.848, 1 - 2.613 and 1.082.
    """
    sum04 = rows[0] + rows[4]
    diff04 = rows[0] - rows[4]
    sum26 = rows[2] + rows[6]
    diff26 = rows[2] - rows[6]
    rotated26 = _multiply_fixed(diff26, 362) - sum26
    even = sum04 + sum26, diff04 + rotated26, diff04 - rotated26, sum04 - sum26

    sum17 = rows[1] + rows[7]
    sum53 = rows[5] + rows[3]
    diff17 = rows[1] - rows[7]
    diff53 = rows[5] - rows[3]
    shared = _multiply_fixed(diff17 + diff53, 473)
    odd0 = sum17 + sum53
    odd1 = _multiply_fixed(diff53, -413) - diff53 + shared - odd0
    odd2 = _multiply_fixed(sum17 - sum53, 362) - odd1
    odd3 = shared - _multiply_fixed(diff17, 277) - odd2

    range_bits = (
        (diff26 + _RANGE_BIAS)
        | (diff17 + _RANGE_BIAS)
        | (diff53 + _RANGE_BIAS)
        | (diff17 + diff53 + _RANGE_BIAS)
        | (sum17 - sum53 + _RANGE_BIAS)
    )
    return _butterfly(even, (odd0, odd1, odd2, odd3)), range_bits


@helper(inline=True)
def _accurate_half(in04: Vector, in26: Vector, in13: Vector, in57: Vector, shift: int) -> Vectors:
    """Return Loeffler, Ligtenberg and Moschytz's transform in 32 bits, from pairs of its inputs.

    The weights are in 8192nds. They are the factors of libjpeg's jidctint.c, multiplied out.
    """
    half = 1 << (shift - 1)  # Every output has it, so this rounds them all.
    sum04 = weigh_pairs(in04, 8192, 8192) + half
    diff04 = weigh_pairs(in04, 8192, -8192) + half
    rotated2 = weigh_pairs(in26, 10703, 4433)
    rotated6 = weigh_pairs(in26, 4433, -10704)
    even = sum04 + rotated2, diff04 + rotated6, diff04 - rotated6, sum04 - rotated2
    odd = (
        weigh_pairs(in13, 11363, 9633) + weigh_pairs(in57, 6437, 2260),
        weigh_pairs(in13, 9633, -2259) + weigh_pairs(in57, -11362, -6436),
        weigh_pairs(in13, 6437, -11362) + weigh_pairs(in57, 2261, 9633),
        weigh_pairs(in13, 2260, -6436) + weigh_pairs(in57, 9633, -11363),
    )
    return _butterfly(even, odd)


@helper(inline=True)
def _accurate_pass(rows: Vectors, shift: int) -> Vectors:
    """Return the accurate transform, rounded by `shift` bits."""
    low04, high04 = pair_up(rows[0], rows[4])
    low26, high26 = pair_up(rows[2], rows[6])
    low13, high13 = pair_up(rows[1], rows[3])
    low57, high57 = pair_up(rows[5], rows[7])
    lows = _accurate_half(low04, low26, low13, low57, shift)
    highs = _accurate_half(high04, high26, high13, high57, shift)
    return (
        _narrow(lows[0], highs[0], shift),
        _narrow(lows[1], highs[1], shift),
        _narrow(lows[2], highs[2], shift),
        _narrow(lows[3], highs[3], shift),
        _narrow(lows[4], highs[4], shift),
        _narrow(lows[5], highs[5], shift),
        _narrow(lows[6], highs[6], shift),
        _narrow(lows[7], highs[7], shift),
    )


@helper(inline=True)
def _narrow(low: Vector, high: Vector, shift: int) -> Vector:
    """Join two halves, drop `shift` low bits, and convert to int16, clamping to its range."""
    narrow: Vector = join_halves(low >> shift, high >> shift)
    return narrow


@helper(inline=True)
def _range_bits(rows: Vectors) -> Vector:
    """Return lanes whose top two bits are clear if that lane of every row fits in 14 bits."""
    return (
        (rows[0] + _RANGE_BIAS)
        | (rows[1] + _RANGE_BIAS)
        | (rows[2] + _RANGE_BIAS)
        | (rows[3] + _RANGE_BIAS)
        | (rows[4] + _RANGE_BIAS)
        | (rows[5] + _RANGE_BIAS)
        | (rows[6] + _RANGE_BIAS)
        | (rows[7] + _RANGE_BIAS)
    )


@helper(inline=True)
def _load_row(memory: Shorts, strip: Strip, x: int, row: int) -> Vector:
    """Return a dequantised row, and leave zeros for the next strip's coefficients to be put in."""
    position = strip.coefficients + row * strip.stride + x
    coefficients = load_wide(memory, position)
    store(memory, position, coefficients & 0)
    dequantised: Vector = coefficients * load_wide(memory, strip.multipliers + row * WIDE)
    return dequantised


@helper(inline=True)
def _load_blocks(memory: Shorts, strip: Strip, x: int) -> Vectors:
    """Return the dequantised coefficients of the blocks from column `x` on."""
    zero: Any = np.int64(0)  # Numba would compile a helper again for each literal.
    return (
        _load_row(memory, strip, x, zero),
        _load_row(memory, strip, x, zero + 1),
        _load_row(memory, strip, x, zero + 2),
        _load_row(memory, strip, x, zero + 3),
        _load_row(memory, strip, x, zero + 4),
        _load_row(memory, strip, x, zero + 5),
        _load_row(memory, strip, x, zero + 6),
        _load_row(memory, strip, x, zero + 7),
    )


@helper(inline=True)
def _store_blocks(memory: Shorts, strip: Strip, x: int, columns: Vectors, shift: int) -> None:
    """Transpose the second pass's output, drop `shift` low bits, and store it as samples."""
    rows = transpose_blocks(columns)
    for row in range(8):
        samples = minimum(maximum(rows[row] >> shift, -128), 127)
        store(memory, strip.samples + row * strip.stride + x, samples)


@helper()
def invert_fast(memory: Shorts, strip: Strip) -> bool:
    """Turn a strip into samples from -128 to 127, and return whether all values were in range."""
    lanes_out_of_range = 0
    for x in range(0, strip.width, WIDE):
        rows, first_bits = _fast_pass(_load_blocks(memory, strip, x))
        columns, second_bits = _fast_pass(transpose_blocks(rows))
        _store_blocks(memory, strip, x, columns, _FAST_SHIFT)
        top_bits = ((first_bits | second_bits) >> 14) & 3
        lanes_out_of_range |= bits_of(top_bits > 0)
    return not lanes_out_of_range


@helper()
def invert_accurately(memory: Shorts, strip: Strip) -> bool:
    """Do what `invert_fast` does, with the accurate DCT."""
    lanes_out_of_range = 0
    for x in range(0, strip.width, WIDE):
        coefficients = _load_blocks(memory, strip, x)
        rows = _accurate_pass(coefficients, _ACCURATE_FIRST_SHIFT)
        columns = _accurate_pass(transpose_blocks(rows), _ACCURATE_SECOND_SHIFT)
        _store_blocks(memory, strip, x, columns, 0)
        top_bits = ((_range_bits(coefficients) | _range_bits(rows)) >> 14) & 3
        lanes_out_of_range |= bits_of(top_bits > 0)
    return not lanes_out_of_range
