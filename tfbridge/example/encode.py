"""Encoding Python values as serialized Examples and SequenceExamples.

Values are typed `Any` here because users may pass anything, and are told if it cannot be stored.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Union, cast

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import ArgumentError
from tfbridge.example import wire
from tfbridge.example.decode import FEATURE_LISTS, FEATURES, entries
from tfbridge.example.losses import first_rounded_integer, require_unspoiled
from tfbridge.example.wire import ENTRY_KEY, ENTRY_VALUE, LIST_ITEM, MAP_ENTRY

FlatValues = Union[Array, list[bytes]]

_TEXT_TYPES = (bytes, str, bytearray, memoryview)
_SCALAR_TYPES = (int, float, *_TEXT_TYPES)
_INT64 = np.iinfo(np.int64)
_FLOAT32_BYTES = 4


def encode_example(mapping: Mapping[str, Any]) -> bytes:
    """Return the serialized Example of `mapping`, which maps str keys to values.

    A value is an int, float, bool, str or bytes, or a list, array or tensor of them. Arrays are
    flattened in row-major order. None and an empty list have no type, so they are stored with no
    kind set, which every spec reads as missing. Floats become float32. One that would then move by
    half a unit or more, or become 0, is an error.
    """
    example, _ = encode_with_dtypes(mapping)
    return example


def encode_with_dtypes(mapping: Mapping[str, object]) -> tuple[bytes, dict[str, str]]:
    """Return the serialized Example of `mapping`, and the dtype of each key that is not null."""
    dtypes: dict[str, str] = {}
    features = _encode_map(mapping, functools.partial(_encode_feature, dtypes))
    return wire.delimited(FEATURES, features), dtypes


def encode_large_example(features: Mapping[str, FlatValues]) -> bytes:
    """Do as `encode_example`, but copy the bytes in lists once, not for each enclosing field."""
    all_entries = []
    for key, values in features.items():
        if isinstance(values, list):
            items = [part for item in values for part in wire.delimited_parts(LIST_ITEM, [item])]
            feature = wire.delimited_parts(wire.BYTES_LIST, items)
        else:
            feature = [encode_feature(values)]
        entry = [
            wire.delimited(ENTRY_KEY, key.encode()),
            *wire.delimited_parts(ENTRY_VALUE, feature),
        ]
        all_entries += wire.delimited_parts(MAP_ENTRY, entry)
    return b"".join(wire.delimited_parts(FEATURES, all_entries))


def encode_feature(value: object) -> bytes:
    """Return the serialized Feature of one value, as `encode_example` would store it."""
    return _encode_feature({}, "", value)


def example_of_value(key: str, dtype: str, value: bytes | memoryview) -> bytes:
    """Return the Example of one feature, given one bytes value or a packed list of numbers."""
    feature = wire.delimited(wire.LIST_OF_DTYPE[dtype], wire.delimited(LIST_ITEM, bytes(value)))
    return wire.delimited(FEATURES, _encode_map({key: value}, lambda _key, _value: feature))


def encode_sequence_example(
    context: Mapping[str, Any] | None, feature_lists: Mapping[str, Any]
) -> bytes:
    """Return a serialized SequenceExample.

    Args:
        context: the features of the whole sequence, as for `encode_example`, or None.
        feature_lists: for each key, a sequence with one value a step.
    """
    if context is None:
        context = {}
    return encode_example(context) + encode_feature_lists(feature_lists)


def encode_feature_lists(feature_lists: Mapping[str, Any]) -> bytes:
    """Return the bytes that make a SequenceExample of the serialized Example before them."""
    return wire.delimited(FEATURE_LISTS, _encode_map(feature_lists, _encode_feature_list))


def keep_features(payload: bytes, features: Collection[str], lists: Collection[str]) -> bytes:
    """Return a serialized record with only these features and feature lists, each as it was."""
    sections = {FEATURES: features, FEATURE_LISTS: lists}
    kept: dict[int, dict[str, bytes]] = {FEATURES: {}, FEATURE_LISTS: {}}
    keeps_all = True
    for section, keys in sections.items():
        for stored_key, (start, end) in entries(payload, (0, len(payload)), section):
            key = stored_key.decode(errors="replace")
            if key in keys:
                kept[section][key] = payload[start:end]
            else:
                keeps_all = False
    if keeps_all:
        return payload
    return b"".join(
        wire.delimited(section, _encode_map(values, lambda _, value: cast(bytes, value)))
        for section, values in kept.items()
        if values or section == FEATURES
    )


def flat_values(value: object) -> tuple[str | None, FlatValues]:
    """Return the dtype that stores `value` (None if nothing tells), and its flattened values."""
    dtype, values = _flatten(value)
    if dtype == "float32" and not isinstance(values, list):
        values = _to_float32(values)
    return dtype, values


def unspoiled_values(value: object) -> tuple[str | None, FlatValues]:
    """Do as `flat_values`, but raise if float32 would spoil a value."""
    dtype, values = _flatten(value)
    if dtype == "float32" and not isinstance(values, list) and values.itemsize > _FLOAT32_BYTES:
        narrowed = _to_float32(values)
        require_unspoiled(values, narrowed)
        values = narrowed
    return dtype, values


def tensor_to_numpy(value: Any) -> Any:
    """Return a tensor of any device as an array, with small floats widened. Leave other values."""
    if not hasattr(value, "detach"):  # This test needs no import of torch.
        return value
    tensor = value.detach().cpu()
    if tensor.is_floating_point() and tensor.element_size() < _FLOAT32_BYTES:
        tensor = tensor.float()  # NumPy lacks some of the small floats.
    return tensor.numpy()


def _flatten(value: Any) -> tuple[str | None, FlatValues]:
    """Do as `flat_values`, but leave floats in their own precision."""
    if type(value) is float:  # The commonest values are spared the search for nested ones.
        return "float32", np.array([value])
    if type(value) is str:
        return "bytes", [value.encode()]
    value = tensor_to_numpy(value)
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        return _flatten_numbers(np.asarray(value))
    if value is None:
        return None, []
    scalars = list(_iterate_scalars(value))
    if not scalars:
        if isinstance(value, np.ndarray):  # It is not numeric, so it is meant for bytes.
            return "bytes", []
        return None, []
    if all(isinstance(scalar, _TEXT_TYPES) for scalar in scalars):
        texts = [text.encode() if isinstance(text, str) else bytes(text) for text in scalars]
        return "bytes", texts
    if all(isinstance(scalar, int) for scalar in scalars):
        # Left to itself, NumPy turns integers that are too large into floats.
        _check_int64(min(scalars), max(scalars))
        return "int64", np.array(scalars, np.int64)
    for scalar in scalars:
        if not isinstance(scalar, (int, float)):
            found = type(scalar).__name__
            if found.startswith("Ragged"):
                found += ". For a record from each row of a batch, use write_batch."
            raise ArgumentError(f"expected only numbers or only str and bytes, found {found}")
    floats = np.array(scalars, np.float64)
    index = first_rounded_integer(scalars, floats)
    if index is not None:
        raise ArgumentError(f"no float holds {scalars[index]}; store it apart from the floats")
    return _flatten_numbers(floats)


def _iterate_scalars(value: Any) -> Iterator[Any]:
    """Yield the scalars of nested lists and arrays, or raise if their rows differ in length."""
    if hasattr(value, "__array__") and not isinstance(value, _TEXT_TYPES):
        if not hasattr(value, "tolist"):
            value = np.asarray(value)
        value = value.tolist()
    if not isinstance(value, (list, tuple, range)):
        yield value
        return
    row_lengths = set()
    for item in value:
        if isinstance(item, _SCALAR_TYPES):
            row_lengths.add(1)
            yield item
        else:
            row = list(_iterate_scalars(item))
            row_lengths.add(len(row))
            yield from row
    if len(row_lengths) > 1:
        raise ArgumentError(
            "rows of different lengths cannot be told apart once flattened; "
            "store their lengths as another feature, or use encode_sequence_example"
        )


def _flatten_numbers(array: Array) -> tuple[str, Array]:
    if array.dtype.kind == "f":
        return "float32", array.ravel()
    if array.dtype == np.uint64 and array.size:
        _check_int64(0, int(array.max()))
    return "int64", array.astype(np.int64).ravel()


def _to_float32(floats: Array) -> Array:
    try:
        with np.errstate(over="raise"):
            return floats.astype(np.float32)
    except FloatingPointError:
        raise ArgumentError(
            "a value is too large for float32. Write numpy.float64(value).tobytes(), and read that "
            'with RawArray(shape, "float64").'
        ) from None


def _check_int64(low: int, high: int) -> None:
    if low < _INT64.min or high > _INT64.max:
        outside = low if low < _INT64.min else high
        raise ArgumentError(f"{outside} does not fit in int64; store it as bytes")


def _encode_map(mapping: Mapping[str, object], encode: Callable[[str, object], bytes]) -> bytes:
    """Return the entries of a protobuf map, whose values are `encode(key, value)`."""
    if not isinstance(mapping, Mapping):
        raise ArgumentError(f"expected a mapping of features, not {type(mapping).__name__}")
    encoded = []
    for key, value in mapping.items():
        if not isinstance(key, str):
            raise ArgumentError(f"feature keys must be str, not {key!r}")
        try:
            entry = wire.delimited(ENTRY_KEY, key.encode())
            entry += wire.delimited(ENTRY_VALUE, encode(key, value))
        except (ArgumentError, UnicodeEncodeError) as error:
            raise ArgumentError(f"cannot encode feature {key!r}: {error}") from None
        encoded.append(wire.delimited(MAP_ENTRY, entry))
    return b"".join(encoded)


def _encode_feature(dtypes: dict[str, str], key: str, value: object) -> bytes:
    """Return a serialized Feature, and enter its dtype in `dtypes` unless it is null."""
    dtype, values = unspoiled_values(value)
    if dtype is None:
        return b""
    if isinstance(values, list):
        if values != [b""]:  # Empty bytes also stand for a null among numbers.
            dtypes[key] = dtype
        items = b"".join(wire.delimited(LIST_ITEM, item) for item in values)
        return wire.delimited(wire.BYTES_LIST, items)
    if dtype == "float32":
        kind = wire.FLOAT_LIST
        packed = values.astype("<f4").tobytes()
    else:
        kind = wire.INT64_LIST
        packed = b"".join(map(wire.varint, values.view("u8").tolist()))
    dtypes[key] = dtype
    if not packed:
        return wire.delimited(kind, b"")
    return wire.delimited(kind, wire.delimited(LIST_ITEM, packed))


def _encode_feature_list(_key: str, steps: Any) -> bytes:
    is_scalar = getattr(steps, "ndim", None) == 0 or not hasattr(steps, "__iter__")
    if is_scalar or isinstance(steps, (*_TEXT_TYPES, Mapping)):
        raise ArgumentError(f"expected a sequence of steps, not {type(steps).__name__}")
    return b"".join(wire.delimited(LIST_ITEM, encode_feature(step)) for step in steps)
