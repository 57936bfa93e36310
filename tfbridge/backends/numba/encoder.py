"""The kernels that turn columns into framed Examples.

A protobuf field starts with its length, so one pass measures every column and a second writes it.
Each row of a column becomes one map entry in its record, which nests these fields:

    entry (1) { key (1), Feature (2) { list (its kind) { values (1) } } }

A kind is the field number of a Feature's list, or 0 for none. A list has a field for each bytes
value, but packs all its numbers into one. Indices are cast to unsigned, which spares Numba's
handling of negative ones.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy import uint64 as u64

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba import crc
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.protobuf.writing import (
    field_size,
    open_field,
    varint_size,
    write_varints,
)
from tfbridge.backends.protocols import OutColumn
from tfbridge.example import wire
from tfbridge.example.wire import BYTES_LIST, FLOAT_LIST, INT64_LIST
from tfbridge.records.format.framing import FOOTER, HEADER, OVERHEAD, footer_for, header_for
from tfbridge.records.format.payloads import Payloads

_KIND_OF_DTYPE = {None: 0, "bytes": BYTES_LIST, "float32": FLOAT_LIST, "int64": INT64_LIST}
_FEATURES_FIELD = 1  # Of an Example.
_ENTRY_FIELD = 1  # Of its features.
_KEY_FIELD = 1  # Of an entry.
_FEATURE_FIELD = 2  # Of an entry.
_VALUES_FIELD = 1  # Of a list.
_FLOAT_BYTES = 4
_HEADER_BYTES = HEADER.size

# For the signatures. Arrow's memory is read-only.
_INTS = "Array(int64, 1, 'C', readonly=True)"
_BYTES = "Array(uint8, 1, 'C', readonly=True)"
_COLUMN = f"{_BYTES}, int64, {_INTS}, {_INTS}, {_INTS}, {_BYTES}"
_USES = ["backends/numba/protobuf/writing"]


def encode(columns: Sequence[OutColumn], num_rows: int) -> Payloads:
    """Return a framed Example for each of `num_rows` rows of the columns."""
    features_sizes = np.zeros(num_rows, np.int64)
    measured = []
    for key, dtype, rows, counts, numbers, data in columns:
        key_field = np.frombuffer(wire.delimited(_KEY_FIELD, key.encode()), np.uint8)
        kind = _KIND_OF_DTYPE[dtype]
        values_sizes = _measure(features_sizes, key_field, kind, rows, counts, numbers, data)
        measured.append((values_sizes, key_field, kind))

    buffer, starts, positions = _open_records(features_sizes)
    for column, (values_sizes, key_field, kind) in zip(columns, measured):
        _, _, rows, counts, numbers, data = column
        _write(buffer, positions, values_sizes, key_field, kind, rows, counts, numbers, data)

    ends = positions  # Writing has moved each to the end of its payload.
    if crc.write_framing is None:
        _write_framing(buffer, starts, ends)
    else:
        crc.write_framing(buffer, starts, ends)
    return Payloads(buffer, starts, ends)


def _write_framing(buffer: Bytes, starts: Ints, ends: Ints) -> None:
    """Write the header and footer around each payload, without the CRC instruction."""
    data = buffer.data
    for start, end in zip(starts.tolist(), ends.tolist()):
        data[start - HEADER.size : start] = header_for(end - start)
        data[end : end + FOOTER.size] = footer_for(bytes(data[start:end]))


@helper()
def _list_size(kind: int, values_size: int) -> int:
    """Return the size of a list's message. Numbers are packed in one field, if there are any."""
    return values_size if kind == BYTES_LIST or values_size == 0 else field_size(values_size)


@helper()
def _feature_size(kind: int, values_size: int) -> int:
    """Return the size of a Feature's message."""
    return field_size(_list_size(kind, values_size)) if kind else 0


@helper()
def _write_bytes(out: Bytes, position: int, data: Bytes, start: int, size: int) -> int:
    """Copy `size` bytes of `data` from `start` on, and return the position after them."""
    for offset in range(size):
        out[u64(position + offset)] = data[u64(start + offset)]
    return position + size


@kernel(f"int64[::1](int64[::1], {_COLUMN})", uses=_USES)
def _measure(
    features_sizes: Ints,
    key_field: Bytes,
    kind: int,
    rows: Ints,
    counts: Ints,
    numbers: Ints,
    data: Bytes,
) -> Ints:
    """Add a column's entries to the records' `features_sizes`, and return each one's values' size.

    It checks all that `_write` relies on.
    """
    if len(rows) != len(counts):
        raise IndexError("the counts do not fit the rows")
    if kind == FLOAT_LIST:
        num_values = len(data) // _FLOAT_BYTES
    elif kind == BYTES_LIST:
        num_values = len(numbers) - 1  # Those are the values' bounds.
    else:
        num_values = len(numbers)
    values_sizes = np.empty(len(rows), np.int64)
    first = 0
    for entry in range(len(rows)):
        if not (
            0 <= rows[entry] < len(features_sizes) and 0 <= counts[entry] <= num_values - first
        ):
            raise IndexError("a row is outside the column")
        values_size = _FLOAT_BYTES * counts[entry] if kind == FLOAT_LIST else 0
        if kind == INT64_LIST:
            for index in range(u64(first), u64(first + counts[entry])):
                values_size += varint_size(u64(numbers[index]))
        elif kind == BYTES_LIST:
            for index in range(first, first + counts[entry]):
                if not 0 <= numbers[index] <= numbers[index + 1] <= len(data):
                    raise IndexError("a value is outside the data")
                values_size += field_size(numbers[index + 1] - numbers[index])
        first += counts[entry]
        values_sizes[entry] = values_size
        entry_size = len(key_field) + field_size(_feature_size(kind, values_size))
        features_sizes[rows[entry]] += field_size(entry_size)
    return values_sizes


@kernel("(int64[::1],)", uses=_USES)
def _open_records(features_sizes: Ints) -> tuple[Bytes, Ints, Ints]:
    """Return a buffer for the frames, where each payload starts, and where its entries do."""
    starts = np.empty(len(features_sizes), np.int64)
    positions = np.empty(len(features_sizes), np.int64)
    end = 0
    for row in range(len(features_sizes)):
        starts[row] = end + _HEADER_BYTES
        end += field_size(features_sizes[row]) + OVERHEAD
    out = np.empty(end, np.uint8)
    for row in range(len(features_sizes)):
        positions[row] = open_field(out, starts[row], _FEATURES_FIELD, features_sizes[row])
    return out, starts, positions


@kernel(f"(uint8[::1], int64[::1], int64[::1], {_COLUMN})", uses=_USES)
def _write(
    out: Bytes,
    positions: Ints,
    values_sizes: Ints,
    key_field: Bytes,
    kind: int,
    rows: Ints,
    counts: Ints,
    numbers: Ints,
    data: Bytes,
) -> None:
    """Write a column's entries at the records' `positions`, and move those past the entries."""
    first = 0
    unsigned_numbers = numbers.view(u64)
    for entry in range(len(rows)):
        values_size = values_sizes[entry]
        stop = first + counts[entry]
        feature_size = _feature_size(kind, values_size)
        position = positions[rows[entry]]
        entry_size = len(key_field) + field_size(feature_size)
        position = open_field(out, position, _ENTRY_FIELD, entry_size)
        position = _write_bytes(out, position, key_field, 0, len(key_field))
        position = open_field(out, position, _FEATURE_FIELD, feature_size)
        if kind:
            position = open_field(out, position, kind, _list_size(kind, values_size))
        if kind == BYTES_LIST:
            for index in range(first, stop):
                size = numbers[index + 1] - numbers[index]
                position = open_field(out, position, _VALUES_FIELD, size)
                position = _write_bytes(out, position, data, numbers[index], size)
        elif kind == FLOAT_LIST and values_size:
            position = open_field(out, position, _VALUES_FIELD, values_size)
            position = _write_bytes(out, position, data, _FLOAT_BYTES * first, values_size)
        elif values_size:
            position = open_field(out, position, _VALUES_FIELD, values_size)
            # What this writes past its end falls on the next entry, or on the footer.
            position = write_varints(out, position, unsigned_numbers[first:stop])
        positions[rows[entry]] = position
        first = stop
