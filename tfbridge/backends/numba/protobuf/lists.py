"""The kernel for feature lists. It is apart so that only those who read them compile it."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.protobuf.wire import (
    DECLINED,
    FIELD_1,
    FIELD_2,
    SOURCES,
    content,
    copy_values,
    count_values,
    map_entry,
)
from tfbridge.example.wire import BYTES_LIST, FLOAT_LIST, INT64_LIST

_checked = helper(boundscheck=True)


@_checked
def _find_list(data: Bytes, position: int, end: int, key: Bytes) -> tuple[bool, int, int]:
    """Whether the record is understood, and the span of the last feature list of that key."""
    list_start = list_end = -1
    while position < end:
        tag = data[position]
        entry_at, position = content(data, position, end)
        if entry_at < 0 or (tag != FIELD_1 and tag != FIELD_2):
            return False, -1, -1
        while tag == FIELD_2 and entry_at < position:
            if data[entry_at] != FIELD_1:
                return False, -1, -1
            entry_start, entry_at = content(data, entry_at, position)
            key_start, key_end, value_start, value_end = map_entry(data, entry_start, entry_at)
            if key_start < 0:
                return False, -1, -1
            same = 0
            if key_end - key_start == len(key):
                while same < len(key) and key[same] == data[key_start + same]:
                    same += 1
                if same == len(key):
                    list_start, list_end = value_start, value_end
    return True, list_start, list_end


@_checked
def _next_step(data: Bytes, position: int, end: int, kind: int) -> tuple[int, int]:
    """The span of a step's list of values. One with no kind set starts beyond its end."""
    if data[position] == FIELD_1:
        start, stop = content(data, position, end)
        if 0 <= start == stop:
            return stop + 1, stop
        if start >= 0 and data[start] == (kind << 3 | 2):
            list_start, list_end = content(data, start, stop)
            if list_end == stop:
                return list_start, list_end
    return DECLINED, DECLINED


@_checked
def _measure_list(data: Bytes, position: int, end: int, kind: int) -> tuple[int, int]:
    """The numbers of steps and of values."""
    num_steps = num_values = 0
    while position < end:
        start, position = _next_step(data, position, end, kind)
        count = count_values(data, start, position, kind)
        if start < 0 or count < 0:
            return DECLINED, DECLINED
        num_steps, num_values = num_steps + 1, num_values + count
    return num_steps, num_values


@kernel(
    "(uint8[::1], int64[::1], int64[::1], uint8[::1], int64)",
    True,
    ["backends/numba/protobuf/wire", *SOURCES],
)
def parse_list(
    data: Bytes, starts: Ints, ends: Ints, key: Bytes, kind: int
) -> tuple[bool, Ints, Ints, Ints, Bytes]:
    """Parse one feature list, whose steps must be of `kind`.

    Returns whether it succeeded; the steps in each row and the values in each step, -1 where
    absent or unset; the integers or bytes spans; and the floats' bytes.
    """
    counts, lists = np.empty(len(starts), np.int64), np.empty((len(starts), 2), np.int64)
    all_steps = all_values = 0
    for row in range(len(starts)):
        is_understood, start, end = _find_list(data, starts[row], ends[row], key)
        num_steps, num_values = _measure_list(data, start, end, kind)
        if not is_understood or num_steps < 0:
            return False, counts, counts, counts, key
        lists[row, 0], lists[row, 1], counts[row] = start, end, num_steps if start >= 0 else -1
        all_steps, all_values = all_steps + num_steps, all_values + num_values

    lengths = np.empty(all_steps, np.int64)
    ints = np.empty(all_values * ((kind == INT64_LIST) + 2 * (kind == BYTES_LIST)), np.int64)
    floats = np.empty(all_values * 4 * (kind == FLOAT_LIST), np.uint8)
    step = at = 0
    for row in range(len(starts)):
        position, end = lists[row, 0], lists[row, 1]
        while position < end and at >= 0:
            start, position = _next_step(data, position, end, kind)
            lengths[step] = count_values(data, start, position, kind) if start <= position else -1
            step, at = step + 1, copy_values(data, start, position, kind, ints, floats, at)
    return at >= 0, counts, lengths, ints, floats
