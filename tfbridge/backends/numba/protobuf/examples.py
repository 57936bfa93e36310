"""The kernel that parses a whole batch of Examples.

It first finds and counts the values of every wanted key. Then it lays out one buffer, with each
key's values after those of the key before, and copies them there.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64 as u64
from numpy.typing import NDArray

from tfbridge.arrays import Bytes, Ints, Mask
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.primitives.buffers import spare_or_new
from tfbridge.backends.numba.protobuf import key_table, short_lists, wire
from tfbridge.backends.numba.protobuf.wire import DECLINED, FIELD_1, FIELD_2, FLOAT_BYTES
from tfbridge.example.specs import EMPTY_BYTES
from tfbridge.example.wire import BYTES_LIST, DELIMITED, FLOAT_LIST

Locations = NDArray[np.int32]

_USES = [
    *wire.SOURCES,
    "backends/numba/protobuf/key_table",
    "backends/numba/protobuf/short_lists",
    "backends/numba/primitives/buffers",
]
_INT_BYTES = 8
_MAX_RECORD_BYTES = 2**31 - 1  # As in protobuf. So a location fits in 32 bits.
_ROWS_PER_TILE = 32
_ABSENT = -1
_EMPTY_BYTES_SIZE = len(EMPTY_BYTES)
_EMPTY_BYTES_WORD = u64(int.from_bytes(EMPTY_BYTES, "little") << 32)  # As `read_word` gives it.

# The columns of a list's location. Its start is from its record's. A short list is given by its
# run, and any other by its fields, with their size negated. An absent list has a count of -1.
_START, _SIZE, _COUNT = range(3)
LOCATION_COLUMNS = 3
# The columns of a key's range in the output.
RANGE_START, RANGE_END, COMMON_LENGTH = range(3)


class _WantedKeys(NamedTuple):
    """The keys to parse: their bytes end to end, their `key_table`, and what each must hold."""

    keys: Bytes
    table: Ints
    kinds: Ints
    nullable: Mask
    refuses_others: bool


@helper(boundscheck=True, inline=True)
def _is_empty_bytes(data: Bytes, start: int, end: int) -> bool:
    """Return whether a Feature is one bytes value of no length."""
    is_as_long = end - start == _EMPTY_BYTES_SIZE
    return is_as_long and key_table.read_word(data, start, end) == _EMPTY_BYTES_WORD


@helper(boundscheck=True, inline=True)
def _read_entry(data: Bytes, position: int, end: int) -> tuple[int, int, int, int, int]:
    """Return the spans of the next entry's key and Feature, or `DECLINED`, and where it ends."""
    key_start, key_end, feature_start, feature_end = wire.read_short_entry(data, position, end)
    entry_end = feature_end
    if key_start < 0 and data[u64(position)] == FIELD_1:
        entry_start, entry_end = wire.read_field(data, position, end)
        key_start, key_end, feature_start, feature_end = wire.read_map_entry(
            data, entry_start, entry_end
        )
    return key_start, key_end, feature_start, feature_end, entry_end


@helper(boundscheck=True, inline=True)
def _locate_lists(
    data: Bytes, record: int, end: int, wanted: _WantedKeys, locations: Locations
) -> bool:
    """Write the location of each wanted list of the record at `record`. False declines the batch.

    In `locations`, every list starts as absent.
    """
    keys, table, kinds, nullable, refuses_others = wanted
    position = record
    while position < end:
        tag = data[position]
        next_entry, position = wire.read_field(data, position, end)
        if next_entry < 0 or (tag != FIELD_1 and tag != FIELD_2):
            return False
        while tag == FIELD_1 and next_entry < position:  # Field 2 has a SequenceExample's lists.
            key_start, key_end, feature_start, feature_end, next_entry = _read_entry(
                data, next_entry, position
            )
            if key_start < 0:
                return False
            table_row = key_table.find_row(data, key_start, key_end, keys, table)
            key_index = table[table_row, key_table.INDEX]
            if key_index < 0:
                if refuses_others:  # Only the reference can add a column.
                    return False
                continue
            key = u64(key_index)
            if locations[key, _COUNT] != _ABSENT:  # A duplicate.
                return False

            kind = kinds[key]
            count = short_lists.count(data, feature_start, feature_end, kind)
            if count:
                run_start = feature_start + short_lists.PREFIX_BYTES
                locations[key, _START] = run_start - record
                locations[key, _SIZE] = feature_end - run_start
                locations[key, _COUNT] = count
            elif nullable[key] and _is_empty_bytes(data, feature_start, feature_end):
                continue
            elif feature_start < feature_end:  # An empty Feature has no kind set.
                list_start, list_end = wire.read_field(data, feature_start, feature_end)
                if data[feature_start] != (kind << 3) | DELIMITED or list_end != feature_end:
                    return False
                locations[key, _START] = list_start - record
                locations[key, _SIZE] = list_start - list_end
                locations[key, _COUNT] = wire.count_values(data, list_start, list_end, kind)
                if locations[key, _COUNT] < 0:
                    return False
    return True


@helper()
def _clear(locations: Locations) -> None:
    for key in range(len(locations)):
        locations[key, _START] = 0
        locations[key, _SIZE] = 0
        locations[key, _COUNT] = _ABSENT


@helper()
def _add_counts(locations: Locations, totals: Ints) -> None:
    for key in range(len(totals)):
        totals[key] += max(locations[key, _COUNT], 0)


@helper(boundscheck=True)
def _lay_out(kinds: Ints, totals: Ints, ranges: Ints) -> int:
    """Give each key an empty range at its place in the output, and return the output's size."""
    size = 0
    for key in range(len(kinds)):
        value_bytes = FLOAT_BYTES
        if kinds[key] != FLOAT_LIST:
            size += -size % _INT_BYTES
            value_bytes = 2 * _INT_BYTES if kinds[key] == BYTES_LIST else _INT_BYTES
        ranges[key, RANGE_START] = size
        ranges[key, RANGE_END] = size
        size += totals[key] * value_bytes
    return size + -size % _INT_BYTES


@helper(boundscheck=True, inline=True)
def _copy_lists(
    data: Bytes,
    records: Ints,
    locations: Locations,
    key: u64,
    kind: int,
    runs: Bytes,
    out: Bytes,
    position: int,
) -> int:
    """Write one key's values of the records that start at `records`, from `position` on in `out`.

    Return the position after them, or a negative number. `runs` is scratch memory.
    """
    ints = out.view(np.int64)
    shift = 0 if kind == FLOAT_LIST else 3  # From an index in their output to a position.
    index = position >> shift
    zero: Any = np.int64(0)  # Numba would compile a helper again for a literal.
    num_bytes = zero  # Of the short lists that wait in `runs`.
    for row in range(len(records)):
        start = records[row] + locations[row, key, _START]
        size = locations[row, key, _SIZE]
        if size >= 0:
            num_bytes = short_lists.append_run(data, start, size, runs, num_bytes)
            continue
        if num_bytes:
            index = wire.copy_run(runs, zero, num_bytes, kind, ints, out, index)
            num_bytes = 0
        index = wire.copy_values(data, start, start - size, kind, ints, out, index)
        if index < 0:
            return DECLINED
    if num_bytes:
        index = wire.copy_run(runs, zero, num_bytes, kind, ints, out, index)
    return index << shift


@helper()
def _write_lengths(locations: Locations, key: u64, lengths: Ints, present: Mask) -> int:
    """Write one key's lengths and presence in some rows. Return their one length, or -1."""
    common_length = int(locations[0, key, _COUNT])
    for row in range(len(locations)):
        count = locations[row, key, _COUNT]
        lengths[row] = max(count, 0)
        present[row] = count >= 0
        common_length |= -int(count != common_length)
    return common_length


@helper(boundscheck=True)
def _copy_batch(
    data: Bytes,
    starts: Ints,
    locations: Locations,
    kinds: Ints,
    ranges: Ints,
    lengths: Ints,
    present: Mask,
    out: Bytes,
    runs: Bytes,
) -> bool:
    """Fill each key's range of `out`, and its lengths and presence. False declines the batch."""
    # A few rows at a time: their bytes stay in the cache, and each key is written in order.
    for first in range(0, len(starts), _ROWS_PER_TILE):
        stop = first + _ROWS_PER_TILE
        records = starts[first:stop]
        tile = locations[first:stop]
        for key in range(len(kinds)):
            length = _write_lengths(tile, u64(key), lengths[key, first:], present[key, first:])
            is_common = first == 0 or length == ranges[key, COMMON_LENGTH]
            ranges[key, COMMON_LENGTH] = length if is_common else -1
            position = ranges[key, RANGE_END]
            position = _copy_lists(data, records, tile, u64(key), kinds[key], runs, out, position)
            if position < 0:
                return False
            ranges[key, RANGE_END] = position
    return True


@kernel(
    "(uint8[::1], int64[::1], int64[::1], uint8[::1], int64[:, ::1], int64[::1], boolean[::1],"
    " boolean, int32[:, :, ::1], int64[:, ::1], uint8[::1])",
    boundscheck=True,
    uses=_USES,
)
def parse_batch(
    data: Bytes,
    starts: Ints,
    ends: Ints,
    keys: Bytes,
    table: Ints,
    kinds: Ints,
    nullable: Mask,
    all_keys: bool,
    locations: Locations,
    lengths: Ints,
    spare: Bytes,
) -> tuple[int, Bytes, Ints, Mask]:
    """Parse the records `data[starts[i]:ends[i]]`, for the keys of a `key_table`.

    Key k must be of `kinds[k]`. If `nullable[k]`, empty bytes count as absent. With `all_keys`, any
    other key declines the batch. `locations` is scratch memory, by row, key and `LOCATION_COLUMNS`.
    `lengths` gets the number of values, by key and row.

    Returns:
        size: the number of bytes of output, or `DECLINED`.
        buffer: starts with the output. It is `spare` if that suits. It has int64 or float32
            numbers, and the start and end in `data` of each bytes value.
        ranges: for each key, its start and end in that, and the length of all its rows, or -1.
        present: whether the key is there with a kind set, by key and row.
    """
    num_rows = len(starts)
    num_keys = len(kinds)
    ranges = np.empty((num_keys, 3), np.int64)
    ranges[:] = -1
    locations_fit = locations.shape == (num_rows, num_keys, LOCATION_COLUMNS)
    lengths_fit = lengths.shape == (num_keys, num_rows)
    if not (locations_fit and lengths_fit):
        raise IndexError("the memory does not fit the batch")
    present = np.empty((num_keys, num_rows), np.bool_)

    totals = np.zeros(num_keys, np.int64)
    wanted = _WantedKeys(keys, table, kinds, nullable, all_keys)
    for row in range(num_rows):
        _clear(locations[row])
        is_too_long = ends[row] - starts[row] > _MAX_RECORD_BYTES
        if is_too_long or not _locate_lists(data, starts[row], ends[row], wanted, locations[row]):
            return DECLINED, spare, ranges, present
        _add_counts(locations[row], totals)

    size = _lay_out(kinds, totals, ranges)
    buffer = spare_or_new(spare, size)
    # Twice what a tile needs, for room to overrun.
    runs = np.zeros(2 * _ROWS_PER_TILE * short_lists.MAX_RUN_BYTES, np.uint8)
    out = buffer[:size]
    if not _copy_batch(data, starts, locations, kinds, ranges, lengths, present, out, runs):
        size = DECLINED
    return size, buffer, ranges, present
