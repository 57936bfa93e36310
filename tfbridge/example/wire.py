"""The part of the protobuf wire format that Examples use.

A message is a series of fields. Each has a tag, which holds its number and its wire type, and then
its content. A *span* is a start and an end in a buffer. Readers take a buffer and a span of it, and
return spans, so that nothing large is copied.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Union

from tfbridge.errors import CorruptRecordError, MalformedExample

Buffer = Union[bytes, memoryview]
Span = tuple[int, int]

# Wire types, which are the low three bits of a tag.
VARINT = 0
FIXED64 = 1
DELIMITED = 2
FIXED32 = 5

# The fields of an Example and of a SequenceExample's maps, and of the lists in those.
MAP_ENTRY = 1
ENTRY_KEY = 1
ENTRY_VALUE = 2
LIST_ITEM = 1  # A value of a Feature's list, or a step of a FeatureList.

# The fields of a Feature, of which one at most is set: its *kind*.
BYTES_LIST = 1
FLOAT_LIST = 2
INT64_LIST = 3
DTYPE_OF_LIST = {BYTES_LIST: "bytes", FLOAT_LIST: "float32", INT64_LIST: "int64"}
LIST_OF_DTYPE = {dtype: kind for kind, dtype in DTYPE_OF_LIST.items()}

_UINT64_MASK = 2**64 - 1


def malformed(problem: str) -> CorruptRecordError:
    """Return the error for bytes that are not an Example. `problem` is what was found."""
    return MalformedExample.of(
        f"expected a serialized Example, found {problem}. If the records hold something else,",
        MalformedExample.READ_RAW,
    )


def read_varint(data: Buffer, position: int, end: int) -> tuple[int, int]:
    """Return the unsigned value of the varint at `position`, and the position after it.

    A varint has up to ten bytes of seven bits each. A byte's top bit says that another follows.
    """
    value = 0
    shift = 0
    while position < end and shift < 10 * 7:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value & _UINT64_MASK, position
        shift += 7
    raise malformed("a varint that does not end")


def fields(data: Buffer, span: Span) -> Iterator[tuple[int, int, Span]]:
    """Yield the number, wire type and content of each field of a message."""
    position, end = span
    while position < end:
        tag, start = read_varint(data, position, end)
        number = tag >> 3
        wire_type = tag & 7
        if not 0 < number < 2**29:  # The range that protobuf allows.
            raise malformed(f"a field numbered {number}")
        if wire_type == DELIMITED:
            length, start = read_varint(data, start, end)
            position = start + length
        elif wire_type == VARINT:
            _, position = read_varint(data, start, end)
        elif wire_type == FIXED32:
            position = start + 4
        elif wire_type == FIXED64:
            position = start + 8
        else:
            raise malformed(f"a field of wire type {wire_type}")
        if position > end:
            raise malformed("a field that runs past the end of its message")
        yield number, wire_type, (start, position)


def submessages(data: Buffer, span: Span, last_number: int) -> Iterator[tuple[int, Span]]:
    """Yield the number and content of each field of a message of length-delimited fields.

    Only such fields, numbered 1 to `last_number`, are allowed. Protobuf would skip the others.
    TensorFlow refuses them, which exposes payloads that are not Examples.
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


def tag_for(number: int, wire_type: int) -> bytes:
    """Encode the tag of a field."""
    return varint(number << 3 | wire_type)


def delimited(number: int, content: bytes) -> bytes:
    """Encode a length-delimited field: its tag, its length and `content`."""
    return varint(number << 3 | DELIMITED) + varint(len(content)) + content


def delimited_parts(number: int, parts: list[bytes]) -> list[bytes]:
    """Do as `delimited`, for content that is in parts, and return parts. None is copied."""
    return [tag_for(number, DELIMITED) + varint(sum(map(len, parts))), *parts]
