"""Finding values in a serialized Example, and replacing them with no other byte changed."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tfbridge.errors import CorruptRecordError
from tfbridge.example import decode, wire
from tfbridge.example.wire import Span
from tfbridge.images.codecs.jpeg_header import MAGIC


class Stored(NamedTuple):
    """A feature in a payload: its own span, and its numbers or the spans of its bytes."""

    span: Span
    dtype: str
    values: list[Any]


def features_in(payload: bytes, dtypes: Collection[str]) -> dict[str, Stored]:
    """Return the features of these dtypes. What is no Example has none."""
    found = {}
    try:
        for key, span in decode.entries(payload, (0, len(payload))):
            dtype, lists = decode.feature_lists(payload, span)
            if dtype is not None and dtype in dtypes:
                values = decode.list_values(payload, dtype, lists).tolist()
                found[key.decode(errors="surrogateescape")] = Stored(span, dtype, values)
    except CorruptRecordError:
        return {}
    return found


def jpegs_in(
    payload: bytes, features: Mapping[str, Stored], keys: Collection[str]
) -> dict[Span, str]:
    """Return the span and the key of each JPEG in the features `keys`, or else in all."""
    return {
        (start, end): key
        for key, stored in features.items()
        if stored.dtype == "bytes" and (not keys or key in keys)
        for start, end in stored.values
        if payload.startswith(MAGIC, start, end)
    }


def replaced(data: bytes, values: Mapping[Span, bytes], message: Span | None = None) -> bytes:
    """Return a protobuf message, by default all of `data`, with the bytes at some spans replaced.

    Nothing else changes but the lengths of the fields that enclose them.
    """
    message = message or (0, len(data))
    values = {span: value for span, value in values.items() if value != data[slice(*span)]}
    if message in values or not values:
        return values.get(message, data[slice(*message)])
    parts, position = [], message[0]
    for number, _, (start, end) in wire.fields(data, message):
        inside = {span: value for span, value in values.items() if start <= span[0] < end}
        own = replaced(data, inside, (start, end)) if inside else None
        parts.append(data[position:end] if own is None else wire.delimited(number, own))
        position = end
    return b"".join(parts)
