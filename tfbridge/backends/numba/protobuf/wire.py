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
from tfbridge.backends.numba.primitives.bits import load
from tfbridge.example.wire import BYTES_LIST, FLOAT_LIST, INT64_LIST

FIELD_1, FIELD_2, _SINGLE_INT, _SINGLE_FLOAT = 0x0A, 0x12, 0x08, 0x0D
DECLINED = -1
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
        return u64(load(data, start) >> u64(8 * max(8 - (end - start), 0)))
    word = u64(0)
    for position in range(start, min(end, start + 8)):
        word = word << u64(8) | u64(data[position])
    return word


@_checked
def _slot(data: Bytes, start: int, end: int, keys: Bytes, bounds: Ints, table: Ints) -> u64:
    """Where the table has that key's number, or the free place where it would."""
    size = end - start
    mixed = u64(size)
    for position in range(start, end, 8):
        mixed = (mixed ^ _word(data, position, end)) * _MIXERS[0]
    slot = (mixed ^ mixed >> u64(32)) * _MIXERS[1] >> u64(32)
    while True:
        slot = slot + u64(1) & u64(len(table) - 1)
        if table[slot] < 0:
            return slot
        own_start, own_end = bounds[u64(table[slot])], bounds[u64(table[slot] + 1)]
        differences = u64(own_end - own_start - size)
        for at in range(0, size, 8):
            differences |= _word(data, start + at, end) ^ _word(keys, own_start + at, own_end)
        if not differences:
            return slot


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
            for byte in data[start:position]:
                count += byte < 0x80
    return count


@_checked
def _locate(
    data: Bytes, position: int, end: int, wanted: Any, all_keys: bool, lists: Ints, counts: Ints
) -> bool:
    """Note the span and the number of values of each wanted list in one record."""
    keys, bounds, table, kinds = wanted
    while position < end:
        tag = data[position]
        entry_at, position = content(data, position, end)
        if entry_at < 0 or (tag != FIELD_1 and tag != FIELD_2):
            return False
        while tag == FIELD_1 and entry_at < position:  # Field 2 is a SequenceExample's lists.
            if data[entry_at] != FIELD_1:
                return False
            entry_start, entry_at = content(data, entry_at, position)
            key_start, key_end, start, feature_end = map_entry(data, entry_start, entry_at)
            if key_start < 0:
                return False
            key = table[_slot(data, key_start, key_end, keys, bounds, table)]
            if key < 0:
                if all_keys:
                    return False
            elif counts[key] >= 0:  # A duplicate.
                return False
            elif start < feature_end:
                list_start, list_end = content(data, start, feature_end)
                if data[start] != (kinds[key] << 3 | 2) or list_end != feature_end:
                    return False
                lists[key, 0], lists[key, 1] = list_start, list_end
                counts[key] = count_values(data, list_start, list_end, kinds[key])
                if counts[key] < 0:
                    return False
    return True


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
            # Without branches, as a number's length cannot be predicted.
            value = shift = shifts = 0
            for byte in data[start:position]:
                value |= (int(byte) & 0x7F) << (shift & 63)
                ints[u64(at)], shifts = value, shifts | shift
                goes_on = -int(np.int64(byte) >> 7)
                at, value, shift = at + 1 + goes_on, value & goes_on, shift + 7 & goes_on
            if shifts > 63:
                return DECLINED
    return at


@kernel(
    "(uint8[::1], int64[::1], int64[::1], uint8[::1], int64[::1], int64[::1], boolean)",
    True,
    ["primitives/bits", "primitives/pointers"],
)
def parse_batch(
    data: Bytes, starts: Ints, ends: Ints, keys: Bytes, bounds: Ints, kinds: Ints, all_keys: bool
) -> tuple[bool, Ints, Mask, Ints, Bytes, Ints]:
    """Parse the keys `keys[bounds[k]:bounds[k + 1]]`, which must be of `kinds[k]`.

    Returns whether it succeeded; lengths and presence by key and row; the integers and bytes
    spans; the floats' bytes; and each key's range in one of those two, and common length or -1.
    """
    num_rows, num_keys = len(starts), len(kinds)
    num_buckets = 4
    while num_buckets < 8 * num_keys:
        num_buckets *= 2
    table = np.empty(num_buckets, np.int64)
    table[:] = -1
    for key in range(num_keys):
        table[_slot(keys, bounds[key], bounds[key + 1], keys, bounds, table)] = key

    lists = np.empty((num_rows, num_keys, 2), np.int64)
    counts = np.empty((num_rows, num_keys), np.int64)
    counts[:] = -1
    wanted = keys, bounds, table, kinds
    succeeded = True
    for row in range(num_rows):
        if not _locate(data, starts[row], ends[row], wanted, all_keys, lists[row], counts[row]):
            succeeded = False
            break

    ranges = np.empty((num_keys, 3), np.int64)
    lengths = np.empty((num_keys, num_rows), np.int64)
    present = np.empty((num_keys, num_rows), np.bool_)
    int_end = float_end = 0
    for key in range(num_keys):
        total, common = 0, counts[0, key] if num_rows else -1
        for row in range(num_rows):
            count = counts[row, key]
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

    for row in range(num_rows):
        for key in range(num_keys):
            if succeeded and counts[row, key] > 0:
                start, end = lists[row, key, 0], lists[row, key, 1]
                ranges[key, 1] = copy_values(
                    data, start, end, kinds[key], ints, floats, ranges[key, 1]
                )
                succeeded = ranges[key, 1] >= 0
    return succeeded, lengths, present, ints, floats, ranges
