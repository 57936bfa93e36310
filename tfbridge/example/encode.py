"""Encoding Python values as serialized Examples and SequenceExamples."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import ArgumentError
from tfbridge.example import wire
from tfbridge.example.decode import FEATURE_LISTS, FEATURES
from tfbridge.example.losses import first_rounded_integer, require_unspoiled

_TEXT = (bytes, str, bytearray, memoryview)
_INT64 = np.iinfo(np.int64)


def encode_example(mapping: Mapping[str, Any]) -> bytes:
    """Return the serialized Example of `mapping`, which maps str keys to values.

    A value is an int, float, bool, str or bytes, or a list, array or tensor of them. Arrays are
    flattened in row-major order. None and an empty list have no type, so they are stored with no
    kind set, which every spec reads as missing. Floats become float32. One that would then move by
    half a unit or more, or become 0, is an error.
    """
    return example_and_dtypes(mapping)[0]


def example_and_dtypes(mapping: Mapping[str, Any]) -> tuple[bytes, dict[str, str]]:
    """Return the serialized Example of `mapping`, and the dtype of each key that is not null."""
    dtypes: dict[str, str] = {}
    features = _map(mapping, functools.partial(_feature, dtypes))
    return wire.delimited(FEATURES, features), dtypes


def encode_feature(value: Any) -> bytes:
    """Return the serialized Feature of one value, as `encode_example` would store it."""
    return _feature({}, "", value)


def encode_sequence_example(
    context: Mapping[str, Any] | None, feature_lists: Mapping[str, Any]
) -> bytes:
    """Return a serialized SequenceExample.

    Args:
        context: the features of the whole sequence, as for `encode_example`, or None.
        feature_lists: for each key, a sequence with one value a step.
    """
    steps = wire.delimited(FEATURE_LISTS, _map(feature_lists, _feature_list))
    return encode_example({} if context is None else context) + steps


def flat_values(value: Any) -> tuple[str | None, Array | list[bytes]]:
    """Return the dtype that stores `value` (None if nothing tells), and its flattened values."""
    dtype, values = _exact_values(value)
    return dtype, _narrowed(values) if dtype == "float32" else values


def _exact_values(value: Any) -> tuple[str | None, Any]:
    """As `flat_values`, with floats in their own precision."""
    if type(value) is float:  # The commonest values are spared the search for nested ones.
        return "float32", np.array([value])
    if type(value) is str:
        return "bytes", [value.encode()]
    if hasattr(value, "detach"):  # A tensor, recognised without importing torch.
        tensor = value.detach().cpu()
        is_small = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy lacks some.
        value = (tensor.float() if is_small else tensor).numpy()
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        return _numbers(np.asarray(value))
    leaves = [] if value is None else list(_leaves(value))
    if not leaves:
        return ("bytes" if isinstance(value, np.ndarray) else None), []
    if all(isinstance(leaf, _TEXT) for leaf in leaves):
        return "bytes", [leaf.encode() if isinstance(leaf, str) else bytes(leaf) for leaf in leaves]
    if all(isinstance(leaf, int) for leaf in leaves):
        # Left to itself, NumPy turns integers that are too large into floats.
        _check_int64(min(leaves), max(leaves))
        return "int64", np.array(leaves, np.int64)
    for leaf in leaves:
        if not isinstance(leaf, (int, float)):
            raise ArgumentError(
                f"expected only numbers or only str and bytes, found {type(leaf).__name__}"
            )
    floats = np.array(leaves, np.float64)
    if (index := first_rounded_integer(leaves, floats)) is not None:
        raise ArgumentError(f"no float holds {leaves[index]}; store it apart from the floats")
    return _numbers(floats)


def _leaves(value: Any) -> Iterator[Any]:
    if hasattr(value, "__array__") and not isinstance(value, _TEXT):
        value = value.tolist() if hasattr(value, "tolist") else np.asarray(value).tolist()
    if not isinstance(value, (list, tuple, range)):
        yield value
        return
    row_lengths = set()
    for item in value:
        if isinstance(item, (int, float, *_TEXT)):
            row_lengths.add(1)
            yield item
        else:
            row = list(_leaves(item))
            row_lengths.add(len(row))
            yield from row
    if len(row_lengths) > 1:
        raise ArgumentError(
            "rows of different lengths cannot be told apart once flattened; "
            "store their lengths as another feature, or use encode_sequence_example"
        )


def _numbers(array: Array) -> tuple[str, Array]:
    if array.dtype.kind != "f":
        if array.dtype == np.uint64 and array.size:
            _check_int64(0, int(array.max()))
        return "int64", array.astype(np.int64).ravel()
    return "float32", array.ravel()


def _narrowed(floats: Array) -> Array:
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


def _map(mapping: Mapping[str, Any], encode: Callable[[str, Any], bytes]) -> bytes:
    if not isinstance(mapping, Mapping):
        raise ArgumentError(f"expected a mapping of features, not {type(mapping).__name__}")
    entries = []
    for key, value in mapping.items():
        if not isinstance(key, str):
            raise ArgumentError(f"feature keys must be str, not {key!r}")
        try:
            entry = wire.delimited(1, key.encode()) + wire.delimited(2, encode(key, value))
        except (ArgumentError, UnicodeEncodeError) as error:
            raise ArgumentError(f"cannot encode feature {key!r}: {error}") from None
        entries.append(wire.delimited(1, entry))
    return b"".join(entries)


def _feature(dtypes: dict[str, str], key: str, value: Any) -> bytes:
    """Return a serialized Feature, and enter its dtype in `dtypes`."""
    dtype, values = _exact_values(value)
    if dtype is None:
        return b""
    if dtype == "float32" and values.itemsize > 4:
        exact, values = values, _narrowed(values)
        require_unspoiled(exact, values)
    if dtype != "bytes" or values != [b""]:  # Empty bytes also stand for a null among numbers.
        dtypes[key] = dtype
    if isinstance(values, list):
        return wire.delimited(wire.BYTES_LIST, b"".join(wire.delimited(1, v) for v in values))
    if dtype == "float32":
        number, packed = wire.FLOAT_LIST, values.astype("<f4").tobytes()
    else:
        number, packed = wire.INT64_LIST, b"".join(map(wire.varint, values.view("u8").tolist()))
    return wire.delimited(number, wire.delimited(1, packed) if packed else b"")


def _feature_list(_key: str, steps: Any) -> bytes:
    is_scalar = getattr(steps, "ndim", None) == 0 or not hasattr(steps, "__iter__")
    if is_scalar or isinstance(steps, (*_TEXT, Mapping)):
        raise ArgumentError(f"expected a sequence of steps, not {type(steps).__name__}")
    return b"".join(wire.delimited(1, encode_feature(step)) for step in steps)
