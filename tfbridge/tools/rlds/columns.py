"""Turning an episode into columns, and those into the values of its record.

A *column* has a value for each step or, for a feature of the whole episode, just one. Its key is
the feature's path, such as "steps/action". Values are typed `Any`, as users may pass anything.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import InputError
from tfbridge.tfds.features import NUMERIC_DTYPES, STEPS, Item
from tfbridge.tools.convert.encoded_values import array_bits

STEP_PREFIX = f"{STEPS}/"
_TEXT_TYPES = str, bytes
_STRING_KINDS = "SUT"  # NumPy's codes.
_ALWAYS_BYTES = "float64", "uint64"  # An Example's lists are of float32 and int64.
_NEVER_BYTES = "float32", "uint32"  # A list is as compact for one. TFDS cannot decode the other.
_MAX_LISTED_BYTES = 1024  # A list of integers takes up to 10 bytes for each.


class Stored(NamedTuple):
    """How features.json declares one value of a column, and what its record holds of them all."""

    item: Item
    values: Array | list[bytes]


def episode_columns(episode: object) -> tuple[dict[str, Any], int]:
    """Return an episode's columns by key, and its number of steps. With none, only its own."""
    if not isinstance(episode, Mapping) or STEPS not in episode:
        found = type(episode).__name__
        if isinstance(episode, Mapping):
            found = f"the keys {list(episode)}"
        raise InputError(
            f'expected a dict with "{STEPS}", found {found}. Give each episode as '
            f'{{"{STEPS}": {{"action": ...}}}}, and a TFDSDataset as_supervised=False.'
        )
    own_features = {name: value for name, value in episode.items() if name != STEPS}
    columns: dict[str, Any] = {key: [value] for key, value in _flatten(own_features, "").items()}
    if taken := [key for key in columns if key.startswith(STEP_PREFIX)]:
        raise InputError(f'the key {taken[0]!r} is beside "{STEPS}". Put it inside.')
    steps = _step_columns(episode[STEPS])
    num_steps = _count_steps(steps)
    if num_steps:
        for key, values in steps.items():
            columns[key] = values if _has_steps(values) else [values] * num_steps
        is_last = np.arange(num_steps) == num_steps - 1
        flags = {"is_first": is_last[::-1], "is_last": is_last, "is_terminal": is_last}
        for name, flag in flags.items():
            columns.setdefault(STEP_PREFIX + name, flag)
    return columns, num_steps


def _step_columns(steps: object) -> dict[str, Any]:
    """Return the columns of steps that are given as columns, or as a dict for each step."""
    if isinstance(steps, Mapping):
        return _flatten(steps, STEP_PREFIX)
    expected = f'expected "{STEPS}" to be a dict of columns, or a list with a dict for each step'
    if not isinstance(steps, Iterable):
        raise InputError(f"{expected}, found {type(steps).__name__}")
    columns: dict[str, list[object]] = {}
    for number, step in enumerate(steps):
        if not isinstance(step, Mapping):
            raise InputError(f"{expected}, found {type(step).__name__} for step {number}")
        values = _flatten(step, STEP_PREFIX)
        if number and values.keys() != columns.keys():
            key = min(values.keys() ^ columns.keys())
            raise InputError(
                f"only one of steps 0 and {number} has {key!r}. Give all the same keys."
            )
        for key, value in values.items():
            columns.setdefault(key, []).append(value)
    return columns


def _flatten(features: Mapping[Any, object], prefix: str) -> dict[str, Any]:
    """Return the values in nested dicts, by their keys joined with slashes."""
    values: dict[str, object] = {}
    for key, value in _walk(features, prefix):
        if key in values:
            raise InputError(f"two values have the key {key!r}. Rename one.")
        values[key] = value
    return values


def _walk(features: Mapping[Any, object], prefix: str) -> Iterator[tuple[str, object]]:
    for name, value in features.items():
        if not isinstance(name, str) or "" in name.split("/"):
            raise InputError(f"expected a name for each key, found {prefix}{name!r}. Rename it.")
        if isinstance(value, Mapping):
            yield from _walk(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def _has_steps(values: object) -> bool:
    """Return whether something has a value for each step, and is not one that they all share."""
    is_scalar = isinstance(values, _TEXT_TYPES) or getattr(values, "ndim", None) == 0
    return hasattr(values, "__len__") and not is_scalar


def _count_steps(columns: Mapping[str, Any]) -> int:
    lengths = {key: len(values) for key, values in columns.items() if _has_steps(values)}
    if columns and not lengths:
        raise InputError(
            f"none of {list(columns)} has a value for each step. Give arrays or lists."
        )
    first_key = next(iter(lengths), "")
    for key, length in lengths.items():
        if length != lengths[first_key]:
            raise InputError(
                f"{key!r} has {length} steps, and {first_key!r} has {lengths[first_key]}. Give "
                f'every column the same steps, and put what has none beside "{STEPS}".'
            )
    return lengths.get(first_key, 0)


def to_array(values: Any) -> Array:
    """Return a column or a value as one little-endian array. Texts stay Python's own."""
    if isinstance(values, _TEXT_TYPES):
        return np.array(values, object)  # NumPy's strings lose trailing NULs.
    if isinstance(values, (list, tuple)):
        return _stack(values)
    if not hasattr(values, "detach"):
        if np.ma.is_masked(values):
            raise InputError("RLDS has no masked values. Fill them in.")
        values = np.asarray(values)
        if values.dtype.kind in _STRING_KINDS:
            return np.asarray(values, object)
    dtype, array = array_bits(values)
    if dtype != array.dtype.name:
        raise InputError(f"NumPy has no {dtype}. Cast it to float32, which changes no value.")
    return array


def _stack(values: Any) -> Array:
    """Return the values of a list as one array. Only Python's own numbers may differ in type."""
    types = set(map(type, values))
    if types <= {int, float, bool}:
        array = np.array(values)
        is_kept = (array.astype(object) == np.array(values, object)) | (array != array)  # Or NaN.
        if not is_kept.all():
            raise InputError(f"{array.dtype} would change one of its numbers. Give an array.")
        return array
    if types <= {str, bytes}:
        return np.array(values, object)
    arrays = list(map(to_array, values))
    for number, array in enumerate(arrays):
        if (array.dtype, array.shape) != (arrays[0].dtype, arrays[0].shape):
            raise InputError(
                f"its value {number} is {array.dtype} of the shape {array.shape}, and its first is "
                f"{arrays[0].dtype} of the shape {arrays[0].shape}. Cast or pad them alike."
            )
    return np.stack(arrays)


def store_column(values: Any) -> Stored:
    """Return a column of numbers or texts as it is stored, with no change of dtype or value."""
    array = to_array(values)
    shape = array.shape[1:]
    if 0 in shape:
        raise InputError(f"its values have the empty shape {shape}. Leave it out.")
    if array.dtype == object:
        return Stored(Item("bytes", shape, is_text=not shape), list(map(_to_bytes, array.flat)))
    dtype = array.dtype.name
    if dtype not in NUMERIC_DTYPES:
        raise InputError(f"RLDS has no {dtype}. Give real numbers or text.")
    is_large = math.prod(shape) * array.itemsize > _MAX_LISTED_BYTES
    if dtype in _ALWAYS_BYTES or (is_large and dtype not in _NEVER_BYTES):
        return Stored(Item(dtype, shape, "bytes"), [row.tobytes() for row in array])
    return Stored(Item(dtype, shape), array)


def _to_bytes(text: object) -> bytes:
    if isinstance(text, bytes):
        return text
    if not isinstance(text, str):
        raise InputError(
            f"expected numbers of one shape or texts, found {text!r:.40}. Convert it, fill it in, "
            "or leave the key out."
        )
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"expected Unicode text ({error}). Give its bytes.") from None
