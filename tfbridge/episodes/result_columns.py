"""Checking what the user's `episode` function returns for one episode, and making it flat columns.

The errors here do not name the episode. The caller adds that.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Union

import numpy as np

from tfbridge.arrays import Array
from tfbridge.episodes.lazy import EpisodeData, LazyColumn
from tfbridge.errors import ArgumentError, FeatureError
from tfbridge.tfds.features import STEPS

KEEP = "keep"  # The key of the column that says which steps are frames.

Column = Union[Array, LazyColumn]

_STRING_KINDS = "SU"
_ALLOWED_KINDS = "biufO" + _STRING_KINDS


class _Constant(np.ndarray[Any, Any]):
    """A column of one value, which stands for every step."""


def checked_columns(
    result: object, episode: EpisodeData, optional_keys: Collection[str]
) -> dict[str, Column]:
    """Return the columns of a result by flat key, leaving out the optional ones that are None."""
    columns = {
        key: _checked_column(key, value, episode, optional_keys) for key, value in _flatten(result)
    }
    return {key: column for key, column in columns.items() if column is not None}


def common_length(columns: Mapping[str, Column]) -> int:
    """Return the number of steps, which all columns but the constant ones must agree on."""
    lengths = {
        key: len(column) for key, column in columns.items() if not isinstance(column, _Constant)
    }
    if not lengths:
        raise ArgumentError(
            f"expected a column with a value for each step from the episode function, found "
            f"{list(columns) or 'no key'}. To drop the episode, return None."
        )
    first_key = next(iter(lengths))
    expected = lengths[first_key]
    for key, length in lengths.items():
        if length != expected:
            raise FeatureError(
                f"key {key!r}: expected {expected} steps, as {first_key!r} has, found {length}, so "
                f"step {min(length, expected)} lacks one of them. Slice every column alike."
            )
    return expected


def _flatten(result: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each value in nested dicts, with its keys joined by slashes."""
    if not isinstance(result, Mapping):
        raise ArgumentError(
            "expected a dict of columns from the episode function, or None to drop the episode, "
            f"found {type(result).__name__}"
        )
    if not prefix and isinstance(result.get(STEPS), Mapping):  # A whole episode: use its steps.
        steps = {**result[STEPS]}
        if KEEP in result:
            steps[KEEP] = result[KEEP]
        result = steps
    for name, value in result.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def _checked_column(
    key: str, value: object, episode: EpisodeData, optional_keys: Collection[str]
) -> Column | None:
    if value is None:
        if key not in optional_keys:
            raise FeatureError(
                f"key {key!r}: expected a column, found None. For a camera that may be missing, "
                f"pass optional_images=[{key!r}]."
            )
        return None
    if isinstance(value, LazyColumn):
        if value.episode is not episode:
            raise FeatureError(f"key {key!r}: expected a column of this episode, found another's")
        return value
    return _to_array(key, value)


def _to_array(key: str, value: object) -> Array:
    """Return a column of numbers, or of objects if it holds text."""
    # Texts become objects, since NumPy's strings lose trailing NULs.
    dtype = object if _is_text(value) else None
    try:
        array = np.asarray(value, dtype)
    except ValueError:  # Its rows differ in shape.
        array = None
    if array is None or array.dtype.kind not in _ALLOWED_KINDS:
        raise FeatureError(
            f"key {key!r}: expected numbers of one shape or a text for each step, found "
            f"{type(value).__name__} of something else"
        )
    if array.dtype.kind in _STRING_KINDS:
        array = array.astype(object)
    if array.ndim == 0:
        return array[None].view(_Constant)
    return array


def _is_text(value: object) -> bool:
    """Return whether a value is a text, or a list or tuple of them."""
    if isinstance(value, (list, tuple)):
        return all(isinstance(element, (bytes, str)) for element in value)
    return isinstance(value, (bytes, str))
