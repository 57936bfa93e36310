"""Decoding serialized Examples and SequenceExamples to Python values.

A record has up to two *sections*, each a map of *entries* by key: its features (a
SequenceExample's context), and its feature lists. A feature list has one Feature for each *step*.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Optional, Union

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Array, Floats, Ints
from tfbridge.errors import ArgumentError
from tfbridge.example import wire
from tfbridge.example.wire import ENTRY_KEY, ENTRY_VALUE, LIST_ITEM, MAP_ENTRY, Buffer, Span

Value = Optional[Union[Array, list[bytes]]]

# The field numbers of the sections.
FEATURES = 1
FEATURE_LISTS = 2

_EMPTY_SPAN = (0, 0)
_UNPACKED_WIRE_TYPES = {"bytes": wire.DELIMITED, "float32": wire.FIXED32, "int64": wire.VARINT}
_FLOAT_BYTES = 4


def decode_example(data: bytes) -> dict[str, Value]:
    """Decode the serialized Example `data` into a dict of its features.

    Each value is an int64 array, a float32 array or a list of bytes. A feature with no kind set is
    None. A SequenceExample gives its context, as in TensorFlow.
    """
    buffer = as_buffer(data)
    features = dict(entries(buffer, (0, len(buffer))))  # Of duplicate keys, the last counts.
    check_value_limit(buffer, features.items(), FEATURES)
    return {key_text(key): decode_feature(buffer, feature) for key, feature in features.items()}


def decode_sequence_example(data: bytes) -> tuple[dict[str, Value], dict[str, list[Value]]]:
    """Decode the serialized SequenceExample `data` into `(context, feature_lists)`.

    The context is a dict like that of `decode_example`. The feature lists are a dict of lists, with
    one such value a step.
    """
    buffer = as_buffer(data)
    stored_lists = dict(entries(buffer, (0, len(buffer)), FEATURE_LISTS))
    check_value_limit(buffer, stored_lists.items(), FEATURE_LISTS)
    decoded_lists = {}
    for stored_key, span in stored_lists.items():
        key = key_text(stored_key)
        steps = wire.submessages(buffer, span, LIST_ITEM)
        decoded_lists[key] = [decode_feature(buffer, step) for _, step in steps]
    return decode_example(data), decoded_lists


def decode_feature(data: Buffer, feature: Span) -> Value:
    """Return a Feature's values, as `decode_example` gives them."""
    dtype, lists = feature_value_lists(data, feature)
    if dtype is None:
        return None
    values = list_values(data, dtype, lists)
    if dtype == "bytes":
        return [bytes(data[start:end]) for start, end in values.tolist()]
    return values


def dtype_of(values: object) -> str:
    """Return the name of the dtype of a feature's values, which are a list if they are bytes."""
    return str(getattr(values, "dtype", "bytes"))


def as_buffer(data: bytes | bytearray | memoryview) -> Buffer:
    """Return a bytes-like object as bytes or a flat memoryview, without copying it."""
    if isinstance(data, bytes):
        return data
    try:
        return memoryview(data).cast("B")
    except TypeError:
        raise ArgumentError(f"expected bytes, not {type(data).__name__}") from None


def entries(data: Buffer, record: Span, section: int = FEATURES) -> Iterator[tuple[bytes, Span]]:
    """Yield each key with the span of its value, in stored order, duplicates included."""
    for number, wire_type, content in wire.fields(data, record):
        if number != section or wire_type != wire.DELIMITED:
            continue
        for _, entry in wire.submessages(data, content, MAP_ENTRY):
            parts = dict(wire.submessages(data, entry, ENTRY_VALUE))
            key_start, key_end = parts.get(ENTRY_KEY, _EMPTY_SPAN)
            yield bytes(data[key_start:key_end]), parts.get(ENTRY_VALUE, _EMPTY_SPAN)


def key_text(key: bytes) -> str:
    """Return a stored key as str. One that is not UTF-8 raises `CorruptRecordError`."""
    try:
        return key.decode()
    except UnicodeDecodeError:
        raise wire.malformed(f"a key that is not UTF-8, {key[:40]!r}") from None


def feature_value_lists(data: Buffer, feature: Span) -> tuple[str | None, list[Span]]:
    """Return a Feature's dtype (None if unset) and the lists that hold its values.

    As in protobuf, lists of one kind are merged, and a list of another kind replaces them.
    """
    dtype: str | None = None
    lists: list[Span] = []
    for number, content in wire.submessages(data, feature, wire.INT64_LIST):
        if wire.DTYPE_OF_LIST[number] != dtype:
            dtype = wire.DTYPE_OF_LIST[number]
            lists = []
        lists.append(content)
    return dtype, lists


def list_values(data: Buffer, dtype: str, lists: list[Span]) -> Array:
    """Return a Feature's values: numbers as they are, bytes as (start, end) rows into `data`.

    Every packed run counts, as in protobuf. TensorFlow silently drops all but the first.
    """
    unpacked_type = _UNPACKED_WIRE_TYPES[dtype]
    runs = []
    for span in lists:
        for number, wire_type, content in wire.fields(data, span):
            if number != LIST_ITEM or wire_type not in (wire.DELIMITED, unpacked_type):
                raise wire.malformed(f"an unknown field in a list of {dtype}")
            runs.append(content)
    if dtype == "bytes":
        return np.array(runs, np.int64).reshape(-1, 2)
    if dtype == "float32":
        return _read_floats(data, runs)
    return read_integers(data, runs)


def read_integers(data: Buffer, runs: list[Span]) -> Ints:
    """Return the values of the varints in these spans."""
    values = []
    for position, end in runs:
        while position < end:
            value, position = wire.read_varint(data, position, end)
            values.append(value)
    return np.array(values, np.uint64).view(np.int64)


def _read_floats(data: Buffer, runs: list[Span]) -> Floats:
    if any((end - start) % _FLOAT_BYTES for start, end in runs):
        raise wire.malformed("a list of floats whose size is not a multiple of 4 bytes")
    joined = b"".join(data[start:end] for start, end in runs)
    return np.frombuffer(joined, "<f4").astype(np.float32)


def check_value_limit(data: Buffer, stored: Iterable[tuple[bytes, Span]], section: int) -> None:
    """Raise if one of a section's `entries` has more values than the limit, without decoding it."""
    limit = limits.current["feature_values"]
    if len(data) <= limit:  # A value takes at least a byte.
        return
    for key, value in stored:
        total = 0
        for feature in _features_in(data, value, section):
            for count in _count_values(data, feature):
                total += count
                if total > limit:
                    raise limits.exceeded_error(
                        "feature_values", f"more in feature {key_text(key)!r}"
                    )


def _features_in(data: Buffer, value: Span, section: int) -> Iterable[Span]:
    """Return the Features of an entry's value: the value itself, or each step of a feature list."""
    if section == FEATURE_LISTS:
        return (step for _, step in wire.submessages(data, value, LIST_ITEM))
    return [value]


def _count_values(data: Buffer, feature: Span) -> Iterator[int]:
    """Yield the number of values in each field of a Feature's lists."""
    dtype, lists = feature_value_lists(data, feature)
    for span in lists:
        for _, _, (start, end) in wire.fields(data, span):
            if dtype == "int64":
                ends_varint = np.frombuffer(data[start:end], np.uint8) < 0x80
                yield int(np.count_nonzero(ends_varint))
            elif dtype == "float32":
                yield (end - start) // _FLOAT_BYTES
            else:
                yield 1
