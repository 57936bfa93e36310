"""The hash table in which the parsing kernel looks up the keys of an Example.

It uses linear probing, and its size is a power of two. A row holds its key's size and its first and
last eight bytes. Those are all of a key of up to 16 bytes, so most lookups compare nothing else.
"""

from __future__ import annotations

import numpy as np
from numpy import uint64 as u64

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.primitives.bits import load_little_endian

# The columns of a row. `INDEX` is the key's among the wanted keys, or -1 in a free row. `START` is
# where its bytes are in the array that has those keys end to end.
INDEX, SIZE, START, FIRST_WORD, LAST_WORD = range(5)
_NUM_COLUMNS = 5
_MIN_ROWS_PER_KEY = 8

_WORD_BYTES = 8
_MIXER = u64(0x9E3779B97F4A7C15)
_FINAL_MIXER = u64(0xBF58476D1CE4E5B9)


@helper(boundscheck=True, inline=True)
def read_word(data: Bytes, start: int, end: int) -> u64:
    """Return the first eight bytes of a span as a little-endian number.

    A shorter span fills the high bytes, and the low ones are 0.
    """
    if 0 <= start < end and start + _WORD_BYTES <= len(data):
        whole_word = load_little_endian(data, start)
        surplus_bytes = max(_WORD_BYTES - (end - start), 0)
        return u64(whole_word << u64(8 * surplus_bytes))
    word = u64(0)
    for position in range(start, min(end, start + _WORD_BYTES)):
        word = (word >> u64(8)) | (u64(data[position]) << u64(56))
    return word


@helper(boundscheck=True, inline=True)
def read_outer_words(data: Bytes, start: int, end: int) -> tuple[np.int64, np.int64]:
    """Return the first and the last word of a key, which overlap in a short one."""
    last_start = max(end - _WORD_BYTES, start)
    # This does what `read_word` does, with one test for both words.
    if 0 <= start < end <= len(data) - _WORD_BYTES:
        shift = u64(8 * (last_start + _WORD_BYTES - end))
        first = load_little_endian(data, start) << shift
        return np.int64(first), np.int64(load_little_endian(data, last_start) << shift)
    return np.int64(read_word(data, start, end)), np.int64(read_word(data, last_start, end))


@helper(inline=True)
def _has_same_middle(data: Bytes, start: int, size: int, keys: Bytes, key_start: int) -> bool:
    """Return whether two keys of this size agree between their first and last words."""
    differences = u64(0)
    for offset in range(_WORD_BYTES, size - _WORD_BYTES, _WORD_BYTES):
        stored_word = read_word(data, start + offset, start + size)
        differences |= stored_word ^ read_word(keys, key_start + offset, key_start + size)
    return not differences


@helper(inline=True)
def find_row(data: Bytes, start: int, end: int, keys: Bytes, table: Ints) -> u64:
    """Return the row of the key `data[start:end]`, or the free row where it would go."""
    # Indexes are unchecked: rows are masked by the table's size, and `read_word` checks its own.
    size = end - start
    first, last = read_outer_words(data, start, end)
    has_middle = size > 2 * _WORD_BYTES
    hashed = ((u64(first) + u64(size)) * _MIXER) ^ u64(last)
    if has_middle:
        for position in range(start + _WORD_BYTES, end - _WORD_BYTES, _WORD_BYTES):
            hashed = (hashed * _MIXER) ^ read_word(data, position, end)
    row = ((hashed ^ (hashed >> u64(32))) * _FINAL_MIXER) >> u64(40)
    while True:
        row &= u64(len(table) - 1)
        differences = (
            (table[row, SIZE] ^ size)
            | (table[row, FIRST_WORD] ^ first)
            | (table[row, LAST_WORD] ^ last)
        )
        if differences == 0:
            if not has_middle or _has_same_middle(data, start, size, keys, table[row, START]):
                return row
        elif table[row, INDEX] < 0:
            return row
        row += u64(1)


@kernel(
    "(uint8[::1], int64[::1])",
    boundscheck=True,
    uses=["backends/numba/primitives/bits", "backends/numba/primitives/pointers"],
)
def build(keys: Bytes, bounds: Ints) -> Ints:
    """Return the table of some distinct keys, where key k is `keys[bounds[k]:bounds[k + 1]]`."""
    num_keys = len(bounds) - 1
    num_rows = 4
    while num_rows < _MIN_ROWS_PER_KEY * num_keys:
        num_rows *= 2
    table = np.empty((num_rows, _NUM_COLUMNS), np.int64)
    table[:] = -1
    for key in range(num_keys):
        start = bounds[key]
        end = bounds[key + 1]
        row = table[find_row(keys, start, end, keys, table)]
        row[INDEX] = key
        row[SIZE] = end - start
        row[START] = start
        row[FIRST_WORD], row[LAST_WORD] = read_outer_words(keys, start, end)
    return table
