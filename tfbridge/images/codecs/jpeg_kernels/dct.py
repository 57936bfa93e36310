"""libjpeg's two inverse DCTs, to the same bits, on several blocks at once.

A vector is one row of the blocks that lie side by side. libjpeg-turbo computes in 16 bits, and what
an overflow gives depends on the processor. So each function says if it came near one.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Bytes
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.vectors import (
    WIDE,
    bits_of,
    cast,
    least,
    load_wide,
    most,
    store,
    transposed,
)
from tfbridge.images.codecs.jpeg_kernels.scan import Shorts

# The row and the column of each coefficient, in the order in which they are stored.
_CELLS = sorted(np.ndindex(8, 8), key=lambda at: (sum(at), at[1 - sum(at) % 2]))
ROWS, COLUMNS = np.array(_CELLS).T.copy()
# The fast DCT leaves these factors to the quantisers. They have 14 bits after the point.
_FACTORS = np.where(np.arange(8), np.sqrt(2) * np.cos(np.arange(8) * np.pi / 16), 1)
_SCALES = np.rint(_FACTORS[ROWS] * _FACTORS[COLUMNS] * (1 << 14)).astype(np.int64)

MULTIPLIERS = 8 * WIDE  # Those of one component.

_inline = helper(inline=True)


class Strip(NamedTuple):
    """A row of blocks, by the places of its parts in memory. Its 8 rows are `stride` apart."""

    coefficients: int
    multipliers: int
    samples: int
    width: int
    stride: int


@helper()
def set_multipliers(quantisers: Bytes, is_fast: bool, out: Shorts) -> None:
    """Write the 8 vectors by which the rows of coefficients are multiplied."""
    for index in range(64):
        value = np.int64(quantisers[index])
        value = value * _SCALES[index] + (1 << 11) >> 12 if is_fast else value
        for block in range(0, WIDE, 8):
            out[np.uint64(ROWS[index] * WIDE + block + COLUMNS[index])] = value


@_inline
def product(values: Any, factor: int) -> Any:
    """The high half of each lane's product with a 16-bit number."""
    return cast(cast(values, np.int32) * factor >> 16, np.int16)


@_inline
def _times(values: Any, factor: int) -> Any:
    """Multiply by `factor` / 256, and round down. The values must fit in 14 bits."""
    return product(values << 2, factor << 6)


@_inline
def _outputs(even: Any, odd: Any) -> Any:
    (a, b, c, d), (e, f, g, h) = even, odd
    return a + e, b + f, c + g, d + h, d - h, c - g, b - f, a - e


@_inline
def _fast_pass(rows: Any) -> Any:
    """Arai, Agui and Nakajima's transform, and `_sizes` of what it multiplies."""
    total, difference = rows[0] + rows[4], rows[0] - rows[4]
    outer, gap = rows[2] + rows[6], rows[2] - rows[6]
    inner = _times(gap, 362) - outer
    even = total + outer, difference + inner, difference - inner, total - outer

    ends, middle = rows[1] + rows[7], rows[5] + rows[3]
    left, right = rows[1] - rows[7], rows[5] - rows[3]
    shared, first = _times(left + right, 473), ends + middle
    second = _times(right, -413) - right + shared - first
    third = _times(ends - middle, 362) - second
    fourth = shared - _times(left, 277) - third

    half = 1 << 13
    sizes = gap + half | left + half | right + half | left + right + half | ends - middle + half
    return _outputs(even, (first, second, third, fourth)), sizes


@_inline
def _accurate_pass(narrow: Any, shift: int) -> Any:
    """Loeffler, Ligtenberg and Moschytz's transform, with 13 bits after the point."""
    zero, one, two, three = _wide(narrow[0]), _wide(narrow[1]), _wide(narrow[2]), _wide(narrow[3])
    four, five, six, seven = _wide(narrow[4]), _wide(narrow[5]), _wide(narrow[6]), _wide(narrow[7])
    base, shared = (zero << 13) + (1 << shift - 1), (two + six) * 4433
    total, difference = base + (four << 13), base - (four << 13)
    outer, inner = shared + two * 6270, shared - six * 15137
    even = total + outer, difference + inner, difference - inner, total - outer

    shared = (one + three + five + seven) * 9633
    ends, middle = (one + seven) * -7373, (three + five) * -20995
    late, early = shared - (three + seven) * 16069, shared - (one + five) * 3196
    odd = (
        one * 12299 + ends + early,
        three * 25172 + middle + late,
        five * 16819 + middle + early,
        seven * 2446 + ends + late,
    )
    a, b, c, d, e, f, g, h = _outputs(even, odd)
    first = _narrow(a, shift), _narrow(b, shift), _narrow(c, shift), _narrow(d, shift)
    return first + (_narrow(e, shift), _narrow(f, shift), _narrow(g, shift), _narrow(h, shift))  # noqa: RUF005


@_inline
def _wide(values: Any) -> Any:
    return cast(values, np.int32)


@_inline
def _narrow(values: Any, shift: int) -> Any:
    """Drop low bits, and convert to int16, at whose ends larger values stop."""
    return cast(least(most(values >> shift, -32768), 32767), np.int16)


@_inline
def _sizes(rows: Any) -> Any:
    """Lanes that are from 0 to 2 ** 14 if all the rows fit in 14 bits."""
    a, b, c, d, e, f, g, h = rows
    half = 1 << 13
    return a + half | b + half | c + half | d + half | e + half | f + half | g + half | h + half


@_inline
def _row(memory: Shorts, strip: Strip, x: int, row: int) -> Any:
    coefficients = load_wide(memory, strip.coefficients + row * strip.stride + x)
    return coefficients * load_wide(memory, strip.multipliers + row * WIDE)


@_inline
def _rows(memory: Shorts, strip: Strip, x: int) -> Any:
    zero: Any = np.int64(0)  # Numba would compile a helper again for each literal.
    return (
        _row(memory, strip, x, zero),
        _row(memory, strip, x, zero + 1),
        _row(memory, strip, x, zero + 2),
        _row(memory, strip, x, zero + 3),
        _row(memory, strip, x, zero + 4),
        _row(memory, strip, x, zero + 5),
        _row(memory, strip, x, zero + 6),
        _row(memory, strip, x, zero + 7),
    )


@_inline
def _store(memory: Shorts, strip: Strip, x: int, columns: Any, shift: int) -> None:
    rows = transposed(columns)
    for row in range(8):
        samples = least(most(rows[row] >> shift, -128), 127)
        store(memory, strip.samples + row * strip.stride + x, samples)


@helper()
def fast(memory: Shorts, strip: Strip) -> bool:
    """Transform a strip to samples around 0, and return whether all values were in range."""
    is_large = 0
    for x in range(0, strip.width, WIDE):
        rows, first = _fast_pass(_rows(memory, strip, x))
        columns, second = _fast_pass(transposed(rows))
        _store(memory, strip, x, columns, 5)
        is_large |= bits_of((first | second) >> 14 & 3 > 0)
    return not is_large


@helper()
def accurate(memory: Shorts, strip: Strip) -> bool:
    """As `fast`, with the accurate DCT."""
    is_large = 0
    for x in range(0, strip.width, WIDE):
        given = _rows(memory, strip, x)
        rows = _accurate_pass(given, 11)
        _store(memory, strip, x, _accurate_pass(transposed(rows), 18), 0)
        is_large |= bits_of((_sizes(given) | _sizes(rows)) >> 14 & 3 > 0)
    return not is_large
