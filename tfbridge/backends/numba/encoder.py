"""The fast way to make framed Examples of columns: measure every entry, and then write it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import uint64 as u64

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba import crc
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.protobuf.writing import field_size, open_field, put_values, varint_size
from tfbridge.backends.protocols import OutColumn
from tfbridge.example import wire
from tfbridge.example.wire import BYTES_LIST, FLOAT_LIST, INT64_LIST
from tfbridge.records.format import framing
from tfbridge.records.format.payloads import Payloads

_LIST_OF_DTYPE = {None: 0, "bytes": BYTES_LIST, "float32": FLOAT_LIST, "int64": INT64_LIST}
# Arrow's memory is read-only.
_INTS, _BYTES = (f"Array({dtype}, 1, 'C', readonly=True)" for dtype in ("int64", "uint8"))
_COLUMN = f"{_BYTES}, int64, {_INTS}, {_INTS}, {_INTS}, {_BYTES}"


def encode(columns: Sequence[OutColumn], num_rows: int) -> Payloads:
    arguments: list[Any] = [
        (np.frombuffer(wire.delimited(1, key.encode()), np.uint8), _LIST_OF_DTYPE[dtype], *arrays)
        for key, dtype, *arrays in columns
    ]
    sizes = np.zeros(num_rows, np.int64)
    contents = [_measure(sizes, *own) for own in arguments]
    buffer, starts, positions = _open_records(sizes)
    for content, own in zip(contents, arguments):
        _write(buffer, positions, content, *own)
    (crc.seal or _seal)(buffer, starts, positions)
    return Payloads(buffer, starts, positions)


def _seal(buffer: Bytes, starts: Ints, ends: Ints) -> None:
    """As `crc.seal`, for processors without its instruction."""
    data = buffer.data
    for start, end in zip(starts.tolist(), ends.tolist()):
        data[start - framing.HEADER.size : start] = framing.header_for(end - start)
        data[end : end + framing.FOOTER.size] = framing.footer_for(bytes(data[start:end]))


@helper()
def _list_size(kind: int, content: int) -> int:
    """The bytes in a list's message. Numbers are packed in one field, unless there are none."""
    return content if kind == BYTES_LIST or content == 0 else field_size(content)


@helper()
def _feature_size(kind: int, content: int) -> int:
    return field_size(_list_size(kind, content)) if kind else 0


@helper()
def _put_bytes(out: Bytes, position: int, data: Bytes, start: int, size: int) -> int:
    for offset in range(size):
        out[u64(position + offset)] = data[u64(start + offset)]
    return position + size


@kernel(f"int64[::1](int64[::1], {_COLUMN})", uses=["backends/numba/protobuf/writing"])
def _measure(
    sizes: Ints, key: Bytes, kind: int, rows: Ints, counts: Ints, numbers: Ints, data: Bytes
) -> Ints:
    """Add a column's entries to the records' `sizes`, and return the bytes of each one's values.

    It checks all that `_write` relies on.
    """
    if len(rows) != len(counts):
        raise IndexError("the counts do not fit the rows")
    total = len(data) // 4 if kind == FLOAT_LIST else len(numbers) - (kind == BYTES_LIST)
    contents, first = np.empty(len(rows), np.int64), 0
    for n in range(len(rows)):
        if not (0 <= rows[n] < len(sizes) and 0 <= counts[n] <= total - first):
            raise IndexError("a row is outside the column")
        content = 4 * counts[n] if kind == FLOAT_LIST else 0
        if kind == INT64_LIST:
            for value in range(u64(first), u64(first + counts[n])):
                content += varint_size(u64(numbers[value]))
        elif kind == BYTES_LIST:
            for value in range(first, first + counts[n]):
                if not 0 <= numbers[value] <= numbers[value + 1] <= len(data):
                    raise IndexError("a value is outside the data")
                content += field_size(numbers[value + 1] - numbers[value])
        contents[n], first = content, first + counts[n]
        sizes[rows[n]] += field_size(len(key) + field_size(_feature_size(kind, content)))
    return contents


@kernel("(int64[::1],)", uses=["backends/numba/protobuf/writing"])
def _open_records(sizes: Ints) -> tuple[Bytes, Ints, Ints]:
    """Return a buffer for the frames, where each payload starts, and where its entries do."""
    starts, positions = np.empty(len(sizes), np.int64), np.empty(len(sizes), np.int64)
    end = 0
    for row in range(len(sizes)):
        starts[row] = end + 12
        end += field_size(sizes[row]) + 16
    out = np.empty(end, np.uint8)
    for row in range(len(sizes)):
        positions[row] = open_field(out, starts[row], 1, sizes[row])
    return out, starts, positions


@kernel(
    f"(uint8[::1], int64[::1], int64[::1], {_COLUMN})", uses=["backends/numba/protobuf/writing"]
)
def _write(
    out: Bytes,
    positions: Ints,
    contents: Ints,
    key: Bytes,
    kind: int,
    rows: Ints,
    counts: Ints,
    numbers: Ints,
    data: Bytes,
) -> None:
    """Write a column's entries at the records' `positions`, and move those on."""
    first, integers = 0, numbers.view(u64)
    for n in range(len(rows)):
        content, stop = contents[n], first + counts[n]
        feature = _feature_size(kind, content)
        at = open_field(out, positions[rows[n]], 1, len(key) + field_size(feature))
        at = open_field(out, _put_bytes(out, at, key, 0, len(key)), 2, feature)
        if kind:
            at = open_field(out, at, kind, _list_size(kind, content))
        if kind == BYTES_LIST:
            for value in range(first, stop):
                size = numbers[value + 1] - numbers[value]
                at = _put_bytes(out, open_field(out, at, 1, size), data, numbers[value], size)
        elif kind == FLOAT_LIST and content:
            at = _put_bytes(out, open_field(out, at, 1, content), data, 4 * first, content)
        elif content:  # What it writes ahead falls on the next entry, or on the footer.
            at = put_values(out, open_field(out, at, 1, content), integers[first:stop])
        positions[rows[n]], first = at, stop
