"""The kernel that parses a whole batch of Examples.

An Example nests length-delimited protobuf fields, shown here with their numbers:

    features (1) { entry (1) { key (1), Feature (2) { list (its kind) { runs (1) } } } }

A kind is the field number of a Feature's list: of bytes, floats or integers. A run is one bytes
value, or packed numbers. The kernel first finds and counts the values of every wanted key, then
allocates its output, and then copies them.

It knows the encodings that real writers produce, and declines the batch on meeting anything else,
valid or not. Positions are checked against their message's end, and Numba checks every index
against its array as well. An index that is cast to unsigned spares its handling of negative ones.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import uint64 as u64

from tfbridge.arrays import Bytes, Ints, Mask
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.primitives.bits import load_little_endian, trailing_zeros
from tfbridge.backends.numba.protobuf import key_table, varints
from tfbridge.backends.numba.protobuf.varints import CONTINUES
from tfbridge.example.specs import EMPTY_BYTES
from tfbridge.example.wire import BYTES_LIST, DELIMITED, FIXED32, FLOAT_LIST, INT64_LIST, VARINT

SOURCES = [
    "backends/numba/protobuf/key_table",
    "backends/numba/protobuf/varints",
    "backends/numba/primitives/bits",
    "backends/numba/primitives/pointers",
    "backends/numba/primitives/vectors",
]
DECLINED = -1
FLOAT_BYTES = 4

# A tag is a field's number, above three bits of wire type.
FIELD_1 = (1 << 3) | DELIMITED
FIELD_2 = (2 << 3) | DELIMITED
_UNPACKED_INT = (1 << 3) | VARINT
_UNPACKED_FLOAT = (1 << 3) | FIXED32
_MAX_LENGTH_BYTES = 5

# A Feature with one short value has a prefix: the list's tag and length, and the run's.
_PREFIX_BYTES = 4
_PREFIX_AND_WORD_BYTES = _PREFIX_BYTES + 8
_SHORT_VALUE_LIMIT = CONTINUES - _PREFIX_BYTES  # Below it, those lengths take a byte each.
_EMPTY_BYTES_WORD = u64(int.from_bytes(EMPTY_BYTES, "little") << 32)  # As `read_word` gives it.

# The columns of a list's location in a record, and of a key's range in the output.
_START, _END, _COUNT = range(3)
_MIN_TABLE_ROWS_PER_KEY = 8
_ROWS_PER_TILE = 16


class _WantedKeys(NamedTuple):
    """The keys to parse: their bytes end to end, their `key_table`, and what each must hold."""

    keys: Bytes
    table: Ints
    kinds: Ints
    nullable: Mask


@helper(boundscheck=True, inline=True)
def read_field(data: Bytes, position: int, end: int) -> tuple[int, int]:
    """Return the content's span for the length-delimited field whose one-byte tag is at `position`.

    Both numbers are `DECLINED` unless the field is whole before `end`.
    """
    # Most lengths have one byte. One comparison tests that, and that the content fits.
    if position + 1 < end and data[u64(position + 1)] < min(CONTINUES, end - position - 1):
        return position + 2, position + 2 + int(data[u64(position + 1)])
    length = 0
    for i in range(min(_MAX_LENGTH_BYTES, end - position - 1)):
        byte = int(data[position + 1 + i])
        length |= (byte & 0x7F) << (7 * i)
        if byte < CONTINUES:
            start = position + 2 + i
            if length <= end - start:
                return start, start + length
            break
    return DECLINED, DECLINED


@helper(boundscheck=True, inline=True)
def _is_single_value(data: Bytes, start: int, end: int, kind: int) -> bool:
    """Return whether a Feature is one short value of that kind, encoded as every writer does.

    It tests the whole encoding at once, and no branch depends on the kind or the length.
    """
    size = end - start - _PREFIX_BYTES
    if not (0 < size < _SHORT_VALUE_LIMIT and 0 <= start <= len(data) - _PREFIX_AND_WORD_BYTES):
        return False
    list_tag = (kind << 3) | DELIMITED
    expected_prefix = list_tag | ((size + 2) << 8) | (FIELD_1 << 16) | (size << 24)
    last_bytes = ~load_little_endian(data, start + _PREFIX_BYTES) & varints.CONTINUATION_BITS
    if kind == FLOAT_LIST:
        number_size = FLOAT_BYTES
    else:  # The size of the first varint, or 0 if it is longer than the word.
        number_size = ((trailing_zeros(last_bytes) + 1) >> 3) * int(last_bytes != 0)
    is_one_value = (kind == BYTES_LIST) | (number_size == size)
    prefix = load_little_endian(data, start) & u64(0xFFFFFFFF)
    return bool((prefix == u64(expected_prefix)) & is_one_value)


@helper(boundscheck=True, inline=True)
def _is_empty_bytes(data: Bytes, start: int, end: int) -> bool:
    """Return whether a Feature is one bytes value of no length."""
    return (
        end - start == _PREFIX_BYTES and key_table.read_word(data, start, end) == _EMPTY_BYTES_WORD
    )


@helper(boundscheck=True, inline=True)
def read_map_entry(data: Bytes, start: int, end: int) -> tuple[int, int, int, int]:
    """Return the spans of a map entry's key and value, which may be stored in either order."""
    if start < end:
        first_start, first_end = read_field(data, start, end)
        if 0 <= first_end < end:
            second_start, second_end = read_field(data, first_end, end)
            if second_end == end and data[start] == FIELD_1 and data[first_end] == FIELD_2:
                return first_start, first_end, second_start, second_end
            if second_end == end and data[start] == FIELD_2 and data[first_end] == FIELD_1:
                return second_start, second_end, first_start, first_end
    return DECLINED, DECLINED, DECLINED, DECLINED


@helper(boundscheck=True, inline=True)
def _read_run(data: Bytes, position: int, end: int, kind: int) -> tuple[int, int]:
    """Return the span of a list's next field: a bytes value, packed numbers or one number."""
    tag = data[position]
    if tag == FIELD_1:
        return read_field(data, position, end)
    if kind == FLOAT_LIST and tag == _UNPACKED_FLOAT and position + (1 + FLOAT_BYTES) <= end:
        return position + 1, position + (1 + FLOAT_BYTES)
    if kind == INT64_LIST and tag == _UNPACKED_INT:
        for last in range(position + 1, end):
            if data[last] < CONTINUES:
                return position + 1, last + 1
    return DECLINED, DECLINED


@helper(boundscheck=True, inline=True)
def count_values(data: Bytes, position: int, end: int, kind: int) -> int:
    """Return the number of values in a list of `kind`, or `DECLINED`."""
    count = 0
    while position < end:
        start, position = _read_run(data, position, end, kind)
        if start < 0:
            return DECLINED
        if kind == BYTES_LIST:
            count += 1
        elif kind == FLOAT_LIST:
            if (position - start) % FLOAT_BYTES:
                return DECLINED
            count += (position - start) // FLOAT_BYTES
        elif start < position:
            if data[position - 1] >= CONTINUES:  # The run ends inside a varint.
                return DECLINED
            count += varints.count(data, start, position)
    return count


@helper(boundscheck=True, inline=True)
def _locate_lists(
    data: Bytes, position: int, end: int, wanted: _WantedKeys, all_keys: bool, locations: Ints
) -> bool:
    """Write the location of each wanted list of one record. Return False to decline the batch.

    Every count in `locations` starts as -1, which means absent. For a Feature that
    `_is_single_value`, the start is that of the value, negated.
    """
    keys, table, kinds, nullable = wanted
    while position < end:
        tag = data[position]
        next_entry, position = read_field(data, position, end)
        if next_entry < 0 or (tag != FIELD_1 and tag != FIELD_2):
            return False
        while tag == FIELD_1 and next_entry < position:  # Field 2 has a SequenceExample's lists.
            if data[u64(next_entry)] != FIELD_1:
                return False
            entry_start, next_entry = read_field(data, next_entry, position)
            key_start, key_end, feature_start, feature_end = read_map_entry(
                data, entry_start, next_entry
            )
            if key_start < 0:
                return False
            table_row = key_table.find_row(data, key_start, key_end, keys, table)
            key_index = table[table_row, key_table.INDEX]
            key = u64(key_index)
            if key_index < 0:
                if all_keys:  # Only the reference can add a column.
                    return False
            elif locations[key, _COUNT] >= 0:  # A duplicate.
                return False
            elif _is_single_value(data, feature_start, feature_end, kinds[key]):
                locations[key, _START] = -feature_start - _PREFIX_BYTES
                locations[key, _END] = feature_end
                locations[key, _COUNT] = 1
            elif nullable[key] and _is_empty_bytes(data, feature_start, feature_end):
                continue
            elif feature_start < feature_end:  # An empty Feature has no kind set.
                list_start, list_end = read_field(data, feature_start, feature_end)
                if data[feature_start] != (kinds[key] << 3) | DELIMITED or list_end != feature_end:
                    return False
                locations[key, _START] = list_start
                locations[key, _END] = list_end
                locations[key, _COUNT] = count_values(data, list_start, list_end, kinds[key])
                if locations[key, _COUNT] < 0:
                    return False
    return True


@helper(boundscheck=True, inline=True)
def _copy_single_value(
    data: Bytes, start: int, end: int, kind: int, ints: Ints, floats: Bytes, index: int
) -> int:
    """Do what `copy_values` does, given the span of a value that `_is_single_value` accepted."""
    if kind == BYTES_LIST:
        ints[u64(index)] = start
        ints[u64(index + 1)] = end
        return index + 2
    word = load_little_endian(data, start)
    if kind == INT64_LIST:
        ints[u64(index)] = varints.decode_word(word)
        return index + 1
    for i in range(FLOAT_BYTES):
        floats[u64(index + i)] = word >> u64(8 * i)
    return index + FLOAT_BYTES


@helper(boundscheck=True, inline=True)
def copy_values(
    data: Bytes, position: int, end: int, kind: int, ints: Ints, floats: Bytes, index: int
) -> int:
    """Write the values of a list that `count_values` accepted, from `index` on in their output.

    Integers and the spans of bytes go to `ints`, and the bytes of floats to `floats`. Return the
    index after them, or `DECLINED`.
    """
    while position < end:
        start, position = _read_run(data, position, end, kind)
        if kind == BYTES_LIST:
            ints[index] = start
            ints[index + 1] = position
            index += 2
        elif kind == FLOAT_LIST:
            for byte in data[start:position]:
                floats[index] = byte
                index += 1
        else:
            index = varints.decode_into(data, start, position, ints, index)
            if index == varints.TOO_LONG:
                return DECLINED
    return index


@kernel(
    "(uint8[::1], int64[::1], int64[::1], uint8[::1], int64[::1], int64[::1],"
    " boolean[::1], boolean)",
    boundscheck=True,
    uses=SOURCES,
)
def parse_batch(
    data: Bytes,
    starts: Ints,
    ends: Ints,
    keys: Bytes,
    key_bounds: Ints,
    kinds: Ints,
    nullable: Mask,
    all_keys: bool,
) -> tuple[bool, Ints, Mask, Ints, Bytes, Ints]:
    """Parse the records `data[starts[i]:ends[i]]`.

    Key k is `keys[key_bounds[k]:key_bounds[k + 1]]`, and must be of `kinds[k]`. If `nullable[k]`,
    empty bytes count as absent. With `all_keys`, any other key declines the batch.

    Returns:
        succeeded: False if the batch is declined.
        lengths: the number of values, by key and row.
        present: whether the key is there with a kind set, by key and row.
        ints: the integers, and the start and end in `data` of each bytes value.
        floats: the bytes of the floats.
        ranges: for each key, its start and end in one of those two, and the length that all its
            rows have, or -1.
    """
    num_rows = len(starts)
    num_keys = len(kinds)

    # Put the keys in a hash table.
    table_size = 4
    while table_size < _MIN_TABLE_ROWS_PER_KEY * num_keys:
        table_size *= 2
    table = np.empty((table_size, key_table.NUM_COLUMNS), np.int64)
    table[:] = -1
    for key in range(num_keys):
        start = key_bounds[key]
        end = key_bounds[key + 1]
        entry = table[key_table.find_row(keys, start, end, keys, table)]
        entry[key_table.INDEX] = key
        entry[key_table.SIZE] = end - start
        entry[key_table.START] = start
        first_word, last_word = key_table.read_outer_words(keys, start, end)
        entry[key_table.FIRST_WORD] = first_word
        entry[key_table.LAST_WORD] = last_word

    # Find each key's list in each record, and count its values.
    locations = np.empty((num_rows, num_keys, 3), np.int64)
    wanted = _WantedKeys(keys, table, kinds, nullable)
    succeeded = True
    for row in range(num_rows):
        for key in range(num_keys):
            locations[row, key, _COUNT] = -1
        succeeded = succeeded and _locate_lists(
            data, starts[row], ends[row], wanted, all_keys, locations[row]
        )

    # Give each key its range of the output.
    ranges = np.empty((num_keys, 3), np.int64)
    lengths = np.empty((num_keys, num_rows), np.int64)
    present = np.empty((num_keys, num_rows), np.bool_)
    num_ints = num_float_bytes = 0
    for key in range(num_keys):
        total = 0
        common_count = locations[0, key, _COUNT] if num_rows else -1
        for row in range(num_rows):
            count = locations[row, key, _COUNT]
            lengths[key, row] = max(count, 0)
            present[key, row] = count >= 0
            total += max(count, 0)
            common_count = common_count if count == common_count else -1
        ranges[key, _COUNT] = common_count
        if kinds[key] == FLOAT_LIST:
            ranges[key, _START] = num_float_bytes
            num_float_bytes += FLOAT_BYTES * total
        else:
            ranges[key, _START] = num_ints
            num_ints += 2 * total if kinds[key] == BYTES_LIST else total
        ranges[key, _END] = ranges[key, _START]  # Copying moves it on.
    ints = np.empty(num_ints, np.int64)
    floats = np.empty(num_float_bytes, np.uint8)

    # Copy a few rows at a time: their bytes stay in the cache, and each key is written in order.
    for first_row in range(0, num_rows if succeeded else 0, _ROWS_PER_TILE):
        for key in range(num_keys):
            kind = kinds[key]
            index = ranges[key, _END]
            for row in range(first_row, min(first_row + _ROWS_PER_TILE, num_rows)):
                start = locations[u64(row), u64(key), _START]
                end = locations[u64(row), u64(key), _END]
                if locations[u64(row), u64(key), _COUNT] <= 0:
                    continue
                if start < 0:
                    index = _copy_single_value(data, -start, end, kind, ints, floats, index)
                else:
                    index = copy_values(data, start, end, kind, ints, floats, index)
                if index < 0:
                    return False, lengths, present, ints, floats, ranges
            ranges[key, _END] = index
    return succeeded, lengths, present, ints, floats, ranges
