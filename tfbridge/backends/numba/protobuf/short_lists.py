"""A quick way through the Features of scalars and of short lists, which fill wide records.

A *short list* is one run of floats or integers, of up to 16 bytes, encoded as every writer does.
The keys of a record come in any order, so no branch depends on whether the numbers are floats.
"""

from __future__ import annotations

from numpy import int64 as i64

from tfbridge.arrays import Bytes
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.bits import count_ones, load_little_endian
from tfbridge.backends.numba.primitives.vectors import WIDE, bits_of, load_wide, store
from tfbridge.backends.numba.protobuf.wire import FIELD_1, FLOAT_BYTES
from tfbridge.example.wire import BYTES_LIST, DELIMITED, INT64_LIST

MAX_RUN_BYTES = WIDE
PREFIX_BYTES = 4  # Before the numbers are the list's tag and length, and the run's.


@helper(inline=True)
def count(data: Bytes, start: int, end: int, kind: int) -> int:
    """Return the number of values in a Feature if it is a short list of that kind, and else 0."""
    size = end - start - PREFIX_BYTES
    has_room = 0 <= start <= len(data) - PREFIX_BYTES - WIDE
    if not (0 < size <= MAX_RUN_BYTES and has_room) or kind == BYTES_LIST:
        return 0
    list_tag = (kind << 3) | DELIMITED
    expected_prefix = list_tag | ((size + 2) << 8) | (FIELD_1 << 16) | (size << 24)
    prefix = i64(load_little_endian(data, start)) & 0xFFFFFFFF

    continuing = bits_of(load_wide(data, start + PREFIX_BYTES) < 0) & ((1 << size) - 1)
    int_problems = continuing >> (size - 1)  # The run ends inside a varint.
    num_ints = size - count_ones(continuing)
    is_int = -int(kind == INT64_LIST)  # All ones, or 0.
    problems = (int_problems & is_int) | (size % FLOAT_BYTES & ~is_int) | (prefix ^ expected_prefix)
    num_values = (num_ints & is_int) | (size // FLOAT_BYTES & ~is_int)
    return 0 if problems else num_values


@helper(inline=True)
def append_run(data: Bytes, start: int, size: int, runs: Bytes, num_bytes: int) -> int:
    """Copy a short list's run after the `num_bytes` that `runs` has, and return the new number.

    Runs that are joined make one run, which is decoded with no branch for each list.
    """
    if not (0 <= start <= len(data) - WIDE and 0 <= num_bytes <= len(runs) - WIDE):
        return num_bytes  # Only an absent list, near the end of `data`, has no room.
    store(runs, num_bytes, load_wide(data, start))
    return num_bytes + size
