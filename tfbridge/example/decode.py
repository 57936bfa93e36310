"""Decoding serialized Examples and SequenceExamples to Python values."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Optional, Union

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Array, Floats, Ints
from tfbridge.errors import ArgumentError
from tfbridge.example import wire
from tfbridge.example.wire import Buffer, Span

Value = Optional[Union[Array, list[bytes]]]

FEATURES, FEATURE_LISTS = 1, 2


def decode_example(data: bytes) -> dict[str, Value]:
    """Decode the serialized Example `data` into a dict of its features.

    Each value is an int64 array, a float32 array or a list of bytes. A feature with no kind set is
    None. A SequenceExample gives its context, as in TensorFlow.
    """
    view = as_buffer(data)
    latest = dict(entries(view, (0, len(view))))
    require_countable(view, latest.items(), FEATURES)
    return {key_text(key): value_of(view, feature) for key, feature in latest.items()}


def decode_sequence_example(data: bytes) -> tuple[dict[str, Value], dict[str, list[Value]]]:
    """Decode the serialized SequenceExample `data` into `(context, feature_lists)`.

    The context is a dict like that of `decode_example`. The feature lists are a dict of lists, with
    one such value a step.
    """
    view = as_buffer(data)
    latest = dict(entries(view, (0, len(view)), FEATURE_LISTS))
    require_countable(view, latest.items(), FEATURE_LISTS)
    feature_lists = {
        key_text(key): [value_of(view, step) for _, step in wire.submessages(view, steps, 1)]
        for key, steps in latest.items()
    }
    return decode_example(data), feature_lists


def dtype_of(values: Any) -> str:
    """Return the name of the dtype of a feature's values, which are a list if they are bytes."""
    return str(getattr(values, "dtype", "bytes"))


def as_buffer(data: Any) -> Buffer:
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
        for _, entry in wire.submessages(data, content, 1):
            parts = dict(wire.submessages(data, entry, 2))
            key_start, key_end = parts.get(1, (0, 0))
            yield bytes(data[key_start:key_end]), parts.get(2, (0, 0))


def key_text(key: bytes) -> str:
    """Return a stored key as str. One that is not UTF-8 raises `CorruptRecordError`."""
    try:
        return key.decode()
    except UnicodeDecodeError:
        raise wire.malformed(f"a key that is not UTF-8, {key[:40]!r}") from None


def feature_lists(data: Buffer, feature: Span) -> tuple[str | None, list[Span]]:
    """Return a Feature's dtype (None if unset) and the lists that hold its values."""
    dtype: str | None = None
    lists: list[Span] = []
    for number, content in wire.submessages(data, feature, wire.INT64_LIST):
        if wire.DTYPE_OF_LIST[number] != dtype:
            dtype, lists = wire.DTYPE_OF_LIST[number], []
        lists.append(content)
    return dtype, lists


def list_values(data: Buffer, dtype: str, lists: list[Span]) -> Array:
    """Return a Feature's values: numbers as they are, bytes as (start, end) rows into `data`.

    Every packed run counts, as in protobuf. TensorFlow silently drops all but the first.
    """
    single = {"bytes": wire.DELIMITED, "float32": wire.FIXED32, "int64": wire.VARINT}[dtype]
    runs = []
    for span in lists:
        for number, wire_type, content in wire.fields(data, span):
            if number != 1 or wire_type not in (wire.DELIMITED, single):
                raise wire.malformed(f"an unknown field in a list of {dtype}")
            runs.append(content)
    if dtype == "bytes":
        return np.array(runs, np.int64).reshape(-1, 2)
    return _floats(data, runs) if dtype == "float32" else integers_in(data, runs)


def require_countable(data: Buffer, stored: Iterable[tuple[bytes, Span]], section: int) -> None:
    """Raise if one of a section's `entries` holds too many values, without decoding any.

    A value takes at least a byte, so few entries need a look.
    """
    limit = limits.current["feature_values"]
    for key, value in stored if len(data) > limit else ():
        steps = wire.submessages(data, value, 1) if section == FEATURE_LISTS else [(0, value)]
        counts = (count for _, step in steps for count in _counts(data, step))
        if any(total > limit for total in itertools.accumulate(counts)):
            raise limits.refusal("feature_values", f"more in feature {key_text(key)!r}")


def _counts(data: Buffer, feature: Span) -> Iterator[int]:
    dtype, lists = feature_lists(data, feature)
    for _, _, (start, end) in (field for span in lists for field in wire.fields(data, span)):
        if dtype == "int64":
            yield int(np.count_nonzero(np.frombuffer(data[start:end], np.uint8) < 0x80))
        else:
            yield 1 if dtype == "bytes" else (end - start) // 4


def _floats(data: Buffer, runs: list[Span]) -> Floats:
    if any((end - start) % 4 for start, end in runs):
        raise wire.malformed("a list of floats whose size is not a multiple of 4 bytes")
    joined = b"".join(data[start:end] for start, end in runs)
    return np.frombuffer(joined, "<f4").astype(np.float32)


def integers_in(data: Buffer, runs: list[Span]) -> Ints:
    """Return the values of the varints in these spans."""
    values = []
    for position, end in runs:
        while position < end:
            value, position = wire.read_varint(data, position, end)
            values.append(value)
    return np.array(values, np.uint64).view(np.int64)


def value_of(data: Buffer, feature: Span) -> Value:
    """Return a Feature's values, as `decode_example` gives them."""
    dtype, lists = feature_lists(data, feature)
    if dtype is None:
        return None
    values = list_values(data, dtype, lists)
    if dtype == "bytes":
        return [bytes(data[start:end]) for start, end in values.tolist()]
    return values
