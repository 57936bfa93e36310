"""The kernel that parses a whole batch of Examples.

It knows the encodings that real writers produce, and declines the batch on meeting anything
else, valid or not. Positions are checked against their message's end, and Numba checks every
index against its array as well.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64 as u64

from tfbridge.arrays import Bytes, Ints, Mask
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.primitives.bits import load_little, trailing_zeros
from tfbridge.backends.numba.protobuf import varints
from tfbridge.example.specs import EMPTY_BYTES
from tfbridge.example.wire import BYTES_LIST, FLOAT_LIST, INT64_LIST

FIELD_1, FIELD_2, _SINGLE_INT, _SINGLE_FLOAT = 0x0A, 0x12, 0x08, 0x0D
DECLINED = -1
SOURCES = [
    "backends/numba/protobuf/varints",
    "backends/numba/primitives/bits",
    "backends/numba/primitives/pointers",
    "backends/numba/primitives/vectors",
]
_ROWS_A_TILE = 16
_EMPTY_BYTES = u64(int.from_bytes(EMPTY_BYTES, "little") << 32)  # As `_word` gives it.
# A row of the hash table: a key's number, its size, its start among the keys, and its `_ends`.
_KEY, _SIZE, _START, _FIRST, _LAST = range(5)
_checked = helper(boundscheck=True, inline=True)
_MIXERS = u64(0x9E3779B97F4A7C15), u64(0xBF58476D1CE4E5B9)


@_checked
def content(data: Bytes, tag: int, end: int) -> tuple[int, int]:
    """The span of the length-delimited field whose one-byte tag is at `tag`."""
    if tag + 1 < end and data[u64(tag + 1)] < min(0x80, end - tag - 1):
        return tag + 2, tag + 2 + int(data[u64(tag + 1)])
    length = 0
    for i in range(min(5, end - tag - 1)):
        byte = int(data[tag + 1 + i])
        length |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            start = tag + 2 + i
            if length <= end - start:
                return start, start + length
            break
    return DECLINED, DECLINED


@_checked
def _word(data: Bytes, start: int, end: int) -> u64:
    """The first eight bytes of a span, or fewer, as a number."""
    if 0 <= start < end and start + 8 <= len(data):
        return u64(load_little(data, start) << u64(8 * max(8 - (end - start), 0)))
    word = u64(0)
    for position in range(start, min(end, start + 8)):
        word = word >> u64(8) | u64(data[position]) << u64(56)
    return word


@_checked
def _ends(data: Bytes, start: int, end: int) -> tuple[np.int64, np.int64]:
    """The first and the last word of a key. With its size, they are all of most keys."""
    return np.int64(_word(data, start, end)), np.int64(_word(data, max(end - 8, start), end))


@_checked
def _slot(data: Bytes, start: int, end: int, keys: Bytes, table: Ints) -> u64:
    """Where the table has that key's row, or the free place where it would."""
    size, (first, last) = end - start, _ends(data, start, end)
    mixed = (u64(first) + u64(size)) * _MIXERS[0] ^ u64(last)
    for position in range(start + 8, end - 8, 8):
        mixed = mixed * _MIXERS[0] ^ _word(data, position, end)
    slot = (mixed ^ mixed >> u64(32)) * _MIXERS[1] >> u64(40)
    while True:
        slot = slot + u64(1) & u64(len(table) - 1)
        differences = (
            table[slot, _SIZE] ^ size | table[slot, _FIRST] ^ first | table[slot, _LAST] ^ last
        )
        own = table[slot, _START]
        for at in range(8, size - 8 if differences == 0 else 0, 8):
            differences |= np.int64(
                _word(data, start + at, end) ^ _word(keys, own + at, own + size)
            )
        if differences == 0 or table[slot, _KEY] < 0:
            return slot


@_checked
def _is_single(data: Bytes, start: int, end: int, kind: int) -> bool:
    """Whether a feature is one short value of that kind, spelled as every writer does.

    It tests the whole spelling at once, and no branch depends on the kind or the length.
    """
    size = end - start - 4
    if not (0 < size < 0x7C and 0 <= start <= len(data) - 12):
        return False
    expected = kind << 3 | 2 | size + 2 << 8 | FIELD_1 << 16 | size << 24
    lasts = ~load_little(data, start + 4) & varints.GOES_ON
    length = 4 if kind == FLOAT_LIST else (trailing_zeros(lasts) + 1 >> 3) * int(lasts != 0)
    is_whole = (kind == BYTES_LIST) | (length == size)
    return bool((load_little(data, start) & u64(0xFFFFFFFF) == u64(expected)) & is_whole)


@_checked
def _is_empty_bytes(data: Bytes, start: int, end: int) -> bool:
    """Whether a feature is one bytes value of no length."""
    return end - start == 4 and _word(data, start, end) == _EMPTY_BYTES


@_checked
def map_entry(data: Bytes, start: int, end: int) -> tuple[int, int, int, int]:
    """The spans of a map entry's key and value, which may come in either order."""
    if start < end:
        first_start, first_end = content(data, start, end)
        if 0 <= first_end < end:
            second_start, second_end = content(data, first_end, end)
            if second_end == end and data[start] == FIELD_1 and data[first_end] == FIELD_2:
                return first_start, first_end, second_start, second_end
            if second_end == end and data[start] == FIELD_2 and data[first_end] == FIELD_1:
                return second_start, second_end, first_start, first_end
    return DECLINED, DECLINED, DECLINED, DECLINED


@_checked
def _next_run(data: Bytes, position: int, end: int, kind: int) -> tuple[int, int]:
    """The span of a list's next field: a bytes value, a packed run or a single number."""
    tag = data[position]
    if tag == FIELD_1:
        return content(data, position, end)
    if kind == FLOAT_LIST and tag == _SINGLE_FLOAT and position + 5 <= end:
        return position + 1, position + 5
    if kind == INT64_LIST and tag == _SINGLE_INT:
        for last in range(position + 1, end):
            if data[last] < 0x80:
                return position + 1, last + 1
    return DECLINED, DECLINED


@_checked
def count_values(data: Bytes, position: int, end: int, kind: int) -> int:
    """Return the number of values in a list of `kind`, or `DECLINED`."""
    count = 0
    while position < end:
        start, position = _next_run(data, position, end, kind)
        if start < 0:
            return DECLINED
        if kind == BYTES_LIST:
            count += 1
        elif kind == FLOAT_LIST:
            if (position - start) % 4:
                return DECLINED
            count += (position - start) // 4
        elif start < position:
            if data[position - 1] >= 0x80:
                return DECLINED
            count += varints.count(data, start, position)
    return count


@_checked
def _locate(data: Bytes, position: int, end: int, wanted: Any, all_keys: bool, found: Ints) -> bool:
    """Note the start, the end and the number of values of each wanted list in one record.

    For a value that `_is_single`, the start is that of the value, negated.
    """
    keys, table, kinds, nullable = wanted
    while position < end:
        tag = data[position]
        entry_at, position = content(data, position, end)
        if entry_at < 0 or (tag != FIELD_1 and tag != FIELD_2):
            return False
        while tag == FIELD_1 and entry_at < position:  # Field 2 is a SequenceExample's lists.
            if data[u64(entry_at)] != FIELD_1:
                return False
            entry_start, entry_at = content(data, entry_at, position)
            key_start, key_end, start, feature_end = map_entry(data, entry_start, entry_at)
            if key_start < 0:
                return False
            number = table[_slot(data, key_start, key_end, keys, table), _KEY]
            key = u64(number)
            if number < 0:
                if all_keys:
                    return False
            elif found[key, 2] >= 0:  # A duplicate.
                return False
            elif _is_single(data, start, feature_end, kinds[key]):
                found[key, 0], found[key, 1], found[key, 2] = -start - 4, feature_end, 1
            elif nullable[key] and _is_empty_bytes(data, start, feature_end):
                continue
            elif start < feature_end:
                list_start, list_end = content(data, start, feature_end)
                if data[start] != (kinds[key] << 3 | 2) or list_end != feature_end:
                    return False
                found[key, 0], found[key, 1] = list_start, list_end
                found[key, 2] = count_values(data, list_start, list_end, kinds[key])
                if found[key, 2] < 0:
                    return False
    return True


@_checked
def _copy_single(
    data: Bytes, start: int, end: int, kind: int, ints: Ints, floats: Bytes, at: int
) -> int:
    """`copy_values` for the span of a value that `_is_single`."""
    if kind == BYTES_LIST:
        ints[u64(at)], ints[u64(at + 1)] = start, end
        return at + 2
    word = load_little(data, start)
    if kind == INT64_LIST:
        ints[u64(at)] = varints.decoded(word)
        return at + 1
    for byte in range(4):
        floats[u64(at + byte)] = word >> u64(8 * byte)
    return at + 4


@_checked
def copy_values(
    data: Bytes, position: int, end: int, kind: int, ints: Ints, floats: Bytes, at: int
) -> int:
    """Append a counted list's values to the output for its kind, and return the new end."""
    while position < end:
        start, position = _next_run(data, position, end, kind)
        if kind == BYTES_LIST:
            ints[at], ints[at + 1] = start, position
            at += 2
        elif kind == FLOAT_LIST:
            for byte in data[start:position]:
                floats[at] = byte
                at += 1
        else:
            at = varints.copy(data, start, position, ints, at)
            if at == varints.TOO_LONG:
                return DECLINED
    return at


@kernel(
    "(uint8[::1], int64[::1], int64[::1], uint8[::1], int64[::1], int64[::1],"
    " boolean[::1], boolean)",
    True,
    SOURCES,
)
def parse_batch(
    data: Bytes,
    starts: Ints,
    ends: Ints,
    keys: Bytes,
    bounds: Ints,
    kinds: Ints,
    nullable: Mask,
    all_keys: bool,
) -> tuple[bool, Ints, Mask, Ints, Bytes, Ints]:
    """Parse the keys `keys[bounds[k]:bounds[k + 1]]`, which must be of `kinds[k]`.

    If `nullable[k]`, empty bytes count as absent.

    Returns whether it succeeded; lengths and presence by key and row; the integers and bytes
    spans; the floats' bytes; and each key's range in one of those two, and common length or -1.
    """
    num_rows, num_keys = len(starts), len(kinds)
    num_buckets = 4
    while num_buckets < 8 * num_keys:
        num_buckets *= 2
    table = np.empty((num_buckets, 5), np.int64)
    table[:] = -1
    for key in range(num_keys):
        start, end = bounds[key], bounds[key + 1]
        entry = table[_slot(keys, start, end, keys, table)]
        entry[_KEY], entry[_SIZE], entry[_START] = key, end - start, start
        entry[_FIRST], entry[_LAST] = _ends(keys, start, end)

    found = np.empty((num_rows, num_keys, 3), np.int64)
    wanted, succeeded = (keys, table, kinds, nullable), True
    for row in range(num_rows):
        for key in range(num_keys):
            found[row, key, 2] = -1
        succeeded = succeeded and _locate(
            data, starts[row], ends[row], wanted, all_keys, found[row]
        )

    ranges = np.empty((num_keys, 3), np.int64)
    lengths = np.empty((num_keys, num_rows), np.int64)
    present = np.empty((num_keys, num_rows), np.bool_)
    int_end = float_end = 0
    for key in range(num_keys):
        total, common = 0, found[0, key, 2] if num_rows else -1
        for row in range(num_rows):
            count = found[row, key, 2]
            lengths[key, row], present[key, row] = max(count, 0), count >= 0
            total, common = total + max(count, 0), common if count == common else -1
        ranges[key, 2] = common
        if kinds[key] == FLOAT_LIST:
            ranges[key, 0] = float_end
            float_end += 4 * total
        else:
            ranges[key, 0] = int_end
            int_end += 2 * total if kinds[key] == BYTES_LIST else total
        ranges[key, 1] = ranges[key, 0]
    ints, floats = np.empty(int_end, np.int64), np.empty(float_end, np.uint8)

    # A few rows at a time: their bytes stay in the cache, and each key's output is written in runs.
    for first in range(0, num_rows if succeeded else 0, _ROWS_A_TILE):
        for key in range(num_keys):
            kind, at = kinds[key], ranges[key, 1]
            for row in range(first, min(first + _ROWS_A_TILE, num_rows)):
                start, end = found[u64(row), u64(key), 0], found[u64(row), u64(key), 1]
                if found[u64(row), u64(key), 2] <= 0:
                    continue
                if start < 0:
                    at = _copy_single(data, -start, end, kind, ints, floats, at)
                else:
                    at = copy_values(data, start, end, kind, ints, floats, at)
                if at < 0:
                    return False, lengths, present, ints, floats, ranges
            ranges[key, 1] = at
    return succeeded, lengths, present, ints, floats, ranges
