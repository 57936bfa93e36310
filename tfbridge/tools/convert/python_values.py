"""Columns from Python's values: numbers, text, lists, dicts, arrays and images."""

from __future__ import annotations

import datetime
import decimal
import functools
import itertools
import json
import numbers
import os
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from tfbridge.example.losses import first_rounded_integer
from tfbridge.tools.convert import encoded_values
from tfbridge.tools.convert.columns import (
    MAX_DEPTH,
    MAX_KEYS,
    TYPES,
    Batch,
    Nesting,
    option,
    too_many_keys,
)
from tfbridge.tools.inputs.parquet import arrow

_BYTES = bytes, bytearray, memoryview
_SPELLED = datetime.date, datetime.time, np.datetime64, os.PathLike, uuid.UUID
_NUMBER_TYPES = set(TYPES) - {"text", "json"}


def add_records(batch: Batch, records: Sequence[Mapping[Any, Any]]) -> None:
    """Add a mapping for each row of the batch."""
    batch.has_open_keys = True
    _add_fields(batch, None, batch.all_rows(), records)


def add_values(batch: Batch, key: str, nesting: Nesting, values: Sequence[Any]) -> None:
    """Add a value for each item of `nesting`, under `key` or under keys that start with it."""
    batch.keys.add(key)
    if batch.choices.types.get(key) == "json":
        values = [
            None if _is_missing(own) else _as_json(batch, key, nesting, n, own)
            for n, own in enumerate(values)
        ]
    if len(nesting.levels) > MAX_DEPTH or key.count("/") > MAX_DEPTH:
        problem = f"expected at most {MAX_DEPTH} levels. Pass {option(key.split('/')[0], 'json')}."
        raise batch.error(key[:80], nesting, 0, problem)
    sorts = set(map(_sort_of_type, set(map(type, values))))
    if "array" in sorts:  # Only some are stored as arrays.
        is_plain = bool(nesting.levels) or key in batch.choices.types
        values = [_unless_array(own, is_plain) for own in values]
        sorts = set(map(_sort_of_type, set(map(type, values))))
    if nesting.levels:
        _add_items(batch, key, nesting, values, sorts - {"null"})
    elif sorts in ({"int"}, {"text"}, {"bytes"}):  # The usual cases need no sorting.
        _add_alike(batch, key, nesting, values, sorts.pop())
    else:
        _add_sorted(batch, key, nesting, values)


def _add_sorted(batch: Batch, key: str, nesting: Nesting, values: Sequence[Any]) -> None:
    """Add rows' values a sort at a time. The survey of all rows decides whether those agree."""
    places: dict[str, list[int]] = defaultdict(list)
    for place, value in enumerate(values):
        sort = _sort_of(value)
        if sort == "float" and value != value:
            sort = "nan"
        places["empty" if sort == "list" and not len(value) else sort].append(place)
    places.pop("null", None)
    for sort, own in places.items():
        rows, chosen = Nesting(nesting.rows[own]), [values[place] for place in own]
        wanted = batch.choices.types.get(key)
        if sort == "empty":
            batch.add_empty(key, rows.inside(np.zeros(len(own), np.int64)))
        elif sort != "nan":
            _add_alike(batch, key, rows, chosen, sort)
        elif key not in batch.choices.nan_is_null and wanted in (None, "float32", "float64"):
            batch.add_numbers(key, rows, np.full(len(own), np.nan), kind="nan")


def _add_items(
    batch: Batch, key: str, nesting: Nesting, values: Sequence[Any], sorts: set[str]
) -> None:
    """Add the items of lists, which must be alike, as their order would be lost otherwise."""
    if sorts == {"int", "float"}:
        sorts = {"float"}
    elif sorts and sorts <= {"text", "bytes", "spelled"}:
        sorts = {"text"}
    if len(sorts) > 1:
        place = next(n for n, own in enumerate(values) if _sort_of(own) == max(sorts))
        problem = f"its lists mix {' and '.join(sorted(sorts))}. Make them alike, or pass"
        raise batch.error(key, nesting, place, f"{problem} {option(key, 'json')}.")
    if sorts not in ({"list"}, {"dict"}):
        nesting = nesting.without(np.array([own is None for own in values], bool))
        values = [own for own in values if own is not None]
    if sorts:
        _add_alike(batch, key, nesting, values, sorts.pop())
    else:
        batch.add_empty(key, nesting)


def _add_alike(batch: Batch, key: str, nesting: Nesting, values: Sequence[Any], sort: str) -> None:
    wanted = batch.choices.types.get(key)
    if sort == "dict":
        _add_fields(batch, key, nesting, values)
    elif sort == "list":
        lists = [() if own is None else own for own in values]
        inner = nesting.inside(np.fromiter(map(len, lists), np.int64, len(lists)))
        add_values(batch, key, inner, list(itertools.chain.from_iterable(lists)))
    elif sort == "array":
        encoded_values.add_arrays(batch, key, nesting, values)
    elif sort == "image":
        encoded_values.add_images(batch, key, nesting, values)
    elif sort in ("int", "float") and wanted != "text":
        batch.add_numbers(key, nesting, _numbers(batch, key, nesting, values, sort))
    elif sort == "text" and wanted in _NUMBER_TYPES:
        text = arrow().array(_encoded(batch, key, nesting, values))
        from tfbridge.tools.convert import arrow_values

        arrow_values.add_column(batch, key, text, nesting)
    elif wanted in _NUMBER_TYPES or (sort == "other" and wanted != "text"):
        advice = f"Convert it, or store its str() with {option(key, 'text')}."
        expected = "numbers" if wanted else "numbers, text, lists, dicts, arrays or images"
        found = f"{type(values[0]).__name__}, {values[0]!r:.40}"
        raise batch.error(key, nesting, 0, f"expected {expected}, found {found}. {advice}")
    else:
        batch.add_each(key, nesting, _encoded(batch, key, nesting, values))


def _add_fields(batch: Batch, key: str | None, nesting: Nesting, values: Sequence[Any]) -> None:
    """Add mappings, as a column for each of their keys. With no `key`, they are whole rows."""
    names = dict.fromkeys(itertools.chain.from_iterable(filter(None, values)))
    names = {name: None for name in names if key is not None or batch.choices.wants(str(name))}
    if len(names) > MAX_KEYS:
        raise too_many_keys(batch.place(Nesting(nesting.rows)), key)
    for name in names:
        fields = [None if own is None else own.get(name) for own in values]
        add_values(batch, str(name) if key is None else f"{key}/{name}", nesting, fields)


def _numbers(batch: Batch, key: str, nesting: Nesting, values: Sequence[Any], sort: str) -> Any:
    try:
        if sort == "float":
            is_narrow = set(map(type, values)) <= {np.float32, np.float16}
            floats = np.array(values, np.float32 if is_narrow else np.float64)
            place = None if key in batch.choices.types else first_rounded_integer(values, floats)
            if place is not None:
                problem = f"no float holds {values[place]}. Keep it with {option(key, 'json')}."
                raise batch.error(key, nesting, place, problem)
            return floats
        # As Python's own, as NumPy would wrap its scalars round.
        integers = list(map(int, values))
        is_unsigned = max(integers) >= 2**63 and min(integers) >= 0
        return np.array(integers, np.uint64 if is_unsigned else np.int64)
    except OverflowError:
        place = max(range(len(values)), key=lambda n: abs(values[n]))
        problem = f"a number does not fit in 64 bits. Keep it with {option(key, 'text')}."
        raise batch.error(key, nesting, place, problem) from None


def _encoded(batch: Batch, key: str, nesting: Nesting, values: Sequence[Any]) -> list[bytes]:
    encoded: list[bytes] = []
    try:
        encoded.extend(map(_bytes_of, values))
    except UnicodeEncodeError as error:
        found = f"half of a surrogate pair, {error.object[error.start]!a}"
        problem = f"expected Unicode text, found {found}. Remove it."
        raise batch.error(key, nesting, len(encoded), problem) from None
    return encoded


def _bytes_of(value: Any) -> bytes:
    if isinstance(value, str):  # Not through str(), which gives the name of an enum's member.
        return value.encode()
    return bytes(value) if isinstance(value, _BYTES) else str(value).encode()


def _as_json(batch: Batch, key: str, nesting: Nesting, place: int, value: Any) -> str:
    def plain(own: Any) -> Any:
        if isinstance(own, (*_SPELLED, decimal.Decimal)):
            return str(own)
        return dict(own) if isinstance(own, Mapping) else own.tolist()

    try:
        return json.dumps(value, ensure_ascii=False, default=plain)
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        problem = f"JSON cannot hold {value!r:.40} ({error}). Convert it, or leave the column out."
        raise batch.error(key, nesting, place, problem) from None


def _is_missing(value: Any) -> bool:
    return _sort_of(value) == "null" or (isinstance(value, float) and value != value)


def _unless_array(value: Any, is_plain: bool) -> Any:
    """The value, as lists or as a scalar unless it is to be stored as an array."""
    if _sort_of(value) != "array":
        return value
    array = value if hasattr(value, "detach") else np.asanyarray(value)
    is_numbers = hasattr(array, "detach") or array.dtype.kind in "biufc"
    if is_numbers and array.ndim and not is_plain and not np.ma.is_masked(array):
        return array
    return array.tolist() if is_numbers or array.dtype.kind != "M" else array.astype(str).tolist()


def _sort_of(value: Any) -> str:
    return _sort_of_type(type(value))  # type: ignore[arg-type]


@functools.cache
def _sort_of_type(kind: type) -> str:
    if kind.__name__ in ("NoneType", "NAType", "NaTType"):  # The last two are pandas's nulls.
        return "null"
    sorts: dict[str, Any] = {
        "other": np.timedelta64,  # NumPy calls it an integer.
        "int": (numbers.Integral, np.bool_),
        "float": (numbers.Real, decimal.Decimal),
        "text": str,
        "bytes": _BYTES,
        "spelled": _SPELLED,
        "dict": Mapping,
        "list": (list, tuple, range),
        "image": Image.Image,
    }
    found = next((sort for sort, kinds in sorts.items() if issubclass(kind, kinds)), None)
    is_array = hasattr(kind, "__array__") and not issubclass(kind, np.generic)
    return found or ("array" if is_array else "other")
