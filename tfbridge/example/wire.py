"""The part of the protobuf wire format that Examples use.

Readers take a buffer and a span of it, and return spans, so that nothing large is copied.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Union

from tfbridge.errors import CorruptRecordError, MalformedExample

Buffer = Union[bytes, memoryview]
Span = tuple[int, int]

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3
DTYPE_OF_LIST = {BYTES_LIST: "bytes", FLOAT_LIST: "float32", INT64_LIST: "int64"}

UINT64_MASK = 2**64 - 1


def malformed(problem: str) -> CorruptRecordError:
    """Return the error for bytes that are not an Example. `problem` is what was found."""
    return MalformedExample.of(
        f"expected a serialized Example, found {problem}. If the records hold something else,",
        MalformedExample.READ_RAW,
    )


def read_varint(data: Buffer, position: int, end: int) -> tuple[int, int]:
    """Return the unsigned value of the varint at `position`, and the position after it."""
    value = shift = 0
    while position < end and shift < 70:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value & UINT64_MASK, position
        shift += 7
    raise malformed("a varint that does not end")


def fields(data: Buffer, span: Span) -> Iterator[tuple[int, int, Span]]:
    """Yield the number, wire type and content of each field of a message."""
    position, end = span
    while position < end:
        tag, start = read_varint(data, position, end)
        number, wire_type = tag >> 3, tag & 7
        if not 0 < number < 2**29:
            raise malformed(f"a field numbered {number}")
        if wire_type == DELIMITED:
            length, start = read_varint(data, start, end)
            position = start + length
        elif wire_type == VARINT:
            _, position = read_varint(data, start, end)
        elif wire_type in (FIXED32, FIXED64):
            position = start + (4 if wire_type == FIXED32 else 8)
        else:
            raise malformed(f"a field of wire type {wire_type}")
        if position > end:
            raise malformed("a field that runs past the end of its message")
        yield number, wire_type, (start, position)


def submessages(data: Buffer, span: Span, last_number: int) -> Iterator[tuple[int, Span]]:
    """Yield the number and content of each field of a message of length-delimited fields.

    Only such fields, numbered 1 to `last_number`, are allowed. Protobuf would skip the others.
    TensorFlow refuses them, which exposes foreign payloads.
    """
    for number, wire_type, content in fields(data, span):
        if wire_type != DELIMITED or number > last_number:
            raise malformed(f"an unknown field (number {number}, wire type {wire_type})")
        yield number, content


def varint(value: int) -> bytes:
    """Encode a non-negative integer as a varint."""
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def delimited(number: int, content: bytes) -> bytes:
    """Encode a length-delimited field: its tag, its length and `content`."""
    return varint(number << 3 | DELIMITED) + varint(len(content)) + content
