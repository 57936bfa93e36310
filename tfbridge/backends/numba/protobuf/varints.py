"""Counting and decoding runs of varints, 64 bytes at a time.

No branch depends on a number's length, which cannot be predicted.
"""

from __future__ import annotations

from numpy import int64 as i64
from numpy import uint64 as u64

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.bits import count_ones, load_little, trailing_zeros
from tfbridge.backends.numba.primitives.vectors import WIDE, bits_of, load_wide

TOO_LONG = -1
GOES_ON = u64(0x8080808080808080)  # In each byte of a word, the bit that says that more follow.
_CHUNK, _MIN_RUN = 64, 16


@helper(inline=True)
def decoded(word: u64) -> int:
    """The varint with which a little-endian word starts. It must end within the word."""
    lasts = ~word & GOES_ON
    word &= lasts ^ lasts - u64(1)
    word = word & u64(0x007F007F007F007F) | word >> u64(1) & u64(0x3F803F803F803F80)
    word = word & u64(0x00003FFF00003FFF) | word >> u64(2) & u64(0x0FFFC0000FFFC000)
    return int(i64(word & u64(0x0FFFFFFF) | word >> u64(4) & u64(0x00FFFFFFF0000000)))


@helper(inline=True)
def _chunk(data: Bytes, at: int, end: int) -> tuple[u64, u64]:
    """Masks of the bytes from `at` that end a number, and that do not. Both stop at `end`."""
    marked = 0
    for part in range(0, _CHUNK, WIDE):
        marked |= bits_of(load_wide(data, at + part) < 0) << part
    inside = ~u64(0) >> u64(max(at + _CHUNK - end, 0))
    return ~u64(marked) & inside, u64(marked) & inside


@helper(boundscheck=True)
def count(data: Bytes, start: int, end: int) -> int:
    """Return the number of varints that end in a span."""
    total = 0
    while 0 <= start < end and start + _CHUNK <= len(data):
        total, start = total + count_ones(_chunk(data, start, end)[0]), start + _CHUNK
    for at in range(start, end):
        total += data[at] < 0x80
    return total


@helper()
def _decode_all(words: Ints) -> None:
    for index in range(len(words)):
        words[index] = decoded(u64(words[index]))


@helper(boundscheck=True)
def copy(data: Bytes, start: int, end: int, ints: Ints, at: int) -> int:
    """Write a span's varints into `ints` at `at`, and return their end there, or `TOO_LONG`."""
    first, chunk = at, start
    while start >= 0 and chunk + _MIN_RUN <= end and chunk + _CHUNK + 8 <= len(data):
        lasts, others = _chunk(data, chunk, end)
        others &= others >> u64(1)
        others &= others >> u64(2)
        if others & others >> u64(4) or chunk + trailing_zeros(lasts) - start >= 8:
            break  # A number is longer than a word, as negative ones are.
        while lasts:
            ints[u64(at)] = load_little(data, start)
            at, start, lasts = at + 1, chunk + trailing_zeros(lasts) + 1, lasts & lasts - u64(1)
        chunk += _CHUNK
    _decode_all(ints[first:at])

    value = shift = shifts = 0
    for byte in data[start:end]:
        value |= (int(byte) & 0x7F) << (shift & 63)
        ints[u64(at)], shifts = value, shifts | shift
        goes_on = -int(i64(byte) >> 7)
        at, value, shift = at + 1 + goes_on, value & goes_on, shift + 7 & goes_on
    return TOO_LONG if shifts > 63 else at
