"""Reading the protobuf fields of an Example, for the kernels that parse them.

An Example nests length-delimited fields, shown here with their numbers:

    features (1) { entry (1) { key (1), Feature (2) { list (its kind) { runs (1) } } } }

A kind is the field number of a Feature's list: of bytes, floats or integers. A run is one bytes
value, or packed numbers.

The kernels know the encodings that real writers produce, and decline a batch on meeting anything
else, valid or not. Positions are checked against their message's end, and Numba checks every index
against its array as well. An index that is cast to unsigned spares its handling of negative ones.
"""

from __future__ import annotations

from numpy import int64 as i64
from numpy import uint64 as u64

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.bits import load_little_endian
from tfbridge.backends.numba.protobuf import varints
from tfbridge.backends.numba.protobuf.varints import CONTINUES
from tfbridge.example.wire import BYTES_LIST, DELIMITED, FIXED32, FLOAT_LIST, INT64_LIST, VARINT

SOURCES = [
    "backends/numba/protobuf/wire",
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


@helper(inline=True)
def read_short_entry(data: Bytes, position: int, end: int) -> tuple[int, int, int, int]:
    """Do what `read_field` and `read_map_entry` do, for an entry of under 128 bytes, key first.

    The spans are `DECLINED` for any other, and near the end of `data`.
    """
    if 0 <= position <= len(data) - 2 * CONTINUES:
        head = int(i64(load_little_endian(data, position)))
        entry_end = position + 2 + ((head >> 8) & 0x7F)
        key_end = position + 4 + ((head >> 24) & 0x7F)
        value_head = int(i64(load_little_endian(data, key_end))) & 0xFFFF
        value_size = entry_end - key_end - 2
        is_short = head & 0x80FF80FF == FIELD_1 | (FIELD_1 << 16)  # Two tags, two short lengths.
        if is_short and value_head == FIELD_2 | (value_size << 8) and entry_end <= end:
            return position + 4, key_end, key_end + 2, entry_end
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


@helper()
def _copy_bytes(source: Bytes, target: Bytes) -> None:
    """Copy bytes. It is unchecked, so that it vectorises."""
    if len(source) != len(target):
        raise IndexError("the values do not fit the output")
    for index in range(len(source)):
        target[index] = source[index]


@helper(boundscheck=True, inline=True)
def copy_run(
    data: Bytes, start: int, end: int, kind: int, ints: Ints, floats: Bytes, index: int
) -> int:
    """Do what `copy_values` does, for one run."""
    if kind == BYTES_LIST:
        ints[index] = start
        ints[index + 1] = end
        return index + 2
    if kind == FLOAT_LIST:
        _copy_bytes(data[start:end], floats[index : index + end - start])
        return index + end - start
    index = varints.decode_into(data, start, end, ints, index)
    return DECLINED if index == varints.TOO_LONG else index


@helper(boundscheck=True)
def copy_values(
    data: Bytes, position: int, end: int, kind: int, ints: Ints, floats: Bytes, index: int
) -> int:
    """Write the values of a list that `count_values` accepted, from `index` on in their output.

    Integers and the spans of bytes go to `ints`, and the bytes of floats to `floats`. Return the
    index after them, or `DECLINED`.
    """
    while position < end and index >= 0:
        start, position = _read_run(data, position, end, kind)
        index = copy_run(data, start, position, kind, ints, floats, index)
    return index
