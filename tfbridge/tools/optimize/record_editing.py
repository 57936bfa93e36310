"""Finding values in a serialized Example, and replacing them with no other byte changed.

A span is the start and the end of some bytes in the payload.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tfbridge.errors import CorruptRecordError
from tfbridge.example import decode, wire
from tfbridge.example.wire import Span
from tfbridge.images.codecs.jpeg_header import MAGIC


class StoredFeature(NamedTuple):
    """A feature in a payload. Its `values` are numbers, or for bytes, each one's [start, end]."""

    span: Span
    dtype: str
    values: list[Any]


def find_features(payload: bytes, dtypes: Collection[str]) -> dict[str, StoredFeature]:
    """Return the features of these dtypes. A payload that is no Example has none."""
    features = {}
    try:
        for stored_key, span in decode.entries(payload, (0, len(payload))):
            dtype, lists = decode.feature_value_lists(payload, span)
            if dtype is not None and dtype in dtypes:
                key = stored_key.decode(errors="surrogateescape")
                values = decode.list_values(payload, dtype, lists).tolist()
                features[key] = StoredFeature(span, dtype, values)
    except CorruptRecordError:
        return {}
    return features


def find_jpegs(
    payload: bytes, features: Mapping[str, StoredFeature], keys: Collection[str]
) -> dict[Span, bytes]:
    """Return the JPEGs in the features `keys`, or in all if that is empty, by their spans."""
    jpegs = {}
    for key, feature in features.items():
        if feature.dtype != "bytes" or (keys and key not in keys):
            continue
        for start, end in feature.values:
            if payload.startswith(MAGIC, start, end):
                jpegs[start, end] = payload[start:end]
    return jpegs


def replace_spans(payload: bytes, replacements: Mapping[Span, bytes]) -> bytes:
    """Return a protobuf message with the bytes at some spans replaced.

    Nothing else changes but the lengths of the fields that enclose them.
    """
    return _replace_within(payload, (0, len(payload)), replacements)


def _replace_within(payload: bytes, message: Span, replacements: Mapping[Span, bytes]) -> bytes:
    """Return the new content of the field at `message`, which holds all the replaced spans."""
    changes = {
        (start, end): value
        for (start, end), value in replacements.items()
        if value != payload[start:end]
    }
    if message in changes:
        return changes[message]
    position, message_end = message
    if not changes:
        return payload[position:message_end]

    parts = []
    for number, _, (start, end) in wire.fields(payload, message):
        inside = {span: value for span, value in changes.items() if start <= span[0] < end}
        if inside:
            parts.append(wire.delimited(number, _replace_within(payload, (start, end), inside)))
        else:
            parts.append(payload[position:end])  # With its tag and length.
        position = end
    return b"".join(parts)
