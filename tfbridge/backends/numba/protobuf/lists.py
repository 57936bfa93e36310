"""The kernel that parses one feature list from a batch of SequenceExamples.

These are the protobuf fields that it goes through, with their numbers:

    feature_lists (2) { entry (1) { key (1), FeatureList (2) { steps (1) } } }

Each step is a Feature, as in `wire`, and the kernel declines what that would. It has a module to
itself, so that only programs that read feature lists compile it.
"""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.protobuf.wire import (
    DECLINED,
    FIELD_1,
    FIELD_2,
    FLOAT_BYTES,
    SOURCES,
    copy_values,
    count_values,
    read_field,
    read_map_entry,
)
from tfbridge.example.wire import BYTES_LIST, DELIMITED, FLOAT_LIST, INT64_LIST

_ABSENT = -1


@helper(boundscheck=True)
def _find_feature_list(data: Bytes, position: int, end: int, key: Bytes) -> tuple[bool, int, int]:
    """Return whether a record is understood, and the span of its last feature list of that key."""
    list_start = list_end = _ABSENT
    while position < end:
        tag = data[position]
        next_entry, position = read_field(data, position, end)
        if next_entry < 0 or (tag != FIELD_1 and tag != FIELD_2):
            return False, _ABSENT, _ABSENT
        while tag == FIELD_2 and next_entry < position:  # Field 1 has the context's features.
            if data[next_entry] != FIELD_1:
                return False, _ABSENT, _ABSENT
            entry_start, next_entry = read_field(data, next_entry, position)
            key_start, key_end, value_start, value_end = read_map_entry(
                data, entry_start, next_entry
            )
            if key_start < 0:
                return False, _ABSENT, _ABSENT
            num_equal = 0
            if key_end - key_start == len(key):
                while num_equal < len(key) and key[num_equal] == data[key_start + num_equal]:
                    num_equal += 1
                if num_equal == len(key):
                    list_start = value_start
                    list_end = value_end
    return True, list_start, list_end


@helper(boundscheck=True)
def _read_step(data: Bytes, position: int, end: int, kind: int) -> tuple[int, int]:
    """Return the span of the next step's list of values, which ends where the step does.

    For a step with no kind set, the span's start is beyond its end.
    """
    if data[position] == FIELD_1:
        step_start, step_end = read_field(data, position, end)
        if 0 <= step_start == step_end:
            return step_end + 1, step_end
        if step_start >= 0 and data[step_start] == (kind << 3) | DELIMITED:
            values_start, values_end = read_field(data, step_start, step_end)
            if values_end == step_end:
                return values_start, values_end
    return DECLINED, DECLINED


@helper(boundscheck=True)
def _count_steps_and_values(data: Bytes, position: int, end: int, kind: int) -> tuple[int, int]:
    """Return the numbers of steps and of values in a feature list, or `DECLINED` for both."""
    num_steps = num_values = 0
    while position < end:
        start, position = _read_step(data, position, end, kind)
        count = count_values(data, start, position, kind)
        if start < 0 or count < 0:
            return DECLINED, DECLINED
        num_steps += 1
        num_values += count
    return num_steps, num_values


@kernel(
    "(uint8[::1], int64[::1], int64[::1], uint8[::1], int64)",
    boundscheck=True,
    uses=SOURCES,
)
def parse_list(
    data: Bytes, starts: Ints, ends: Ints, key: Bytes, kind: int
) -> tuple[bool, Ints, Ints, Ints, Bytes]:
    """Parse the feature list `key` of each record `data[starts[i]:ends[i]]`. It must be of `kind`.

    Returns:
        succeeded: False if the batch is declined.
        step_counts: the number of steps in each record, or -1 where the list is absent.
        lengths: the number of values in each step, or -1 where it has no kind set.
        ints: the integers, or the start and end in `data` of each bytes value.
        floats: the bytes of the floats.
    """
    step_counts = np.empty(len(starts), np.int64)
    list_spans = np.empty((len(starts), 2), np.int64)
    total_steps = total_values = 0
    for row in range(len(starts)):
        is_understood, start, end = _find_feature_list(data, starts[row], ends[row], key)
        num_steps, num_values = _count_steps_and_values(data, start, end, kind)
        if not is_understood or num_steps < 0:
            return False, step_counts, step_counts, step_counts, key  # Any arrays of these types.
        list_spans[row, 0] = start
        list_spans[row, 1] = end
        step_counts[row] = num_steps if start >= 0 else _ABSENT
        total_steps += num_steps
        total_values += num_values

    num_ints = num_float_bytes = 0
    if kind == INT64_LIST:
        num_ints = total_values
    elif kind == BYTES_LIST:
        num_ints = 2 * total_values
    elif kind == FLOAT_LIST:
        num_float_bytes = FLOAT_BYTES * total_values
    lengths = np.empty(total_steps, np.int64)
    ints = np.empty(num_ints, np.int64)
    floats = np.empty(num_float_bytes, np.uint8)

    step = index = 0
    for row in range(len(starts)):
        position = list_spans[row, 0]
        end = list_spans[row, 1]
        while position < end and index >= 0:
            start, position = _read_step(data, position, end, kind)
            has_kind = start <= position
            lengths[step] = count_values(data, start, position, kind) if has_kind else _ABSENT
            step += 1
            index = copy_values(data, start, position, kind, ints, floats, index)
    return index >= 0, step_counts, lengths, ints, floats
