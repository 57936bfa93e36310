"""Adding Python values to a batch as flat columns: numbers, text, lists, dicts, arrays and images.

Values are handled by *category*, which follows from their type: "null", "int", "float", "text",
"bytes", "spelled" (dates, paths and UUIDs, spelled out by `str()`), "dict", "list", "image",
"numbers" (a `NumberList`), "array" or "other". Messages show these names. An *item* is a value's
index in its sequence.
"""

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

from tfbridge.arrays import Array
from tfbridge.example.losses import first_rounded_integer
from tfbridge.tools.convert import encoded_values
from tfbridge.tools.convert.choices import (
    MAX_DEPTH,
    MAX_KEYS,
    TYPES,
    too_many_keys_error,
    type_option,
)
from tfbridge.tools.convert.columns import Batch, Nesting
from tfbridge.tools.convert.key_stats import StatsHints
from tfbridge.tools.inputs.parquet import import_pyarrow


class NumberList(np.ndarray[Any, Any]):
    """An array that is stored as a list of numbers, not as bytes. Only its first size may vary."""


_BYTES = bytes, bytearray, memoryview
_STORED_AS_STR = datetime.date, datetime.time, np.datetime64, os.PathLike, uuid.UUID
_NULL_TYPE_NAMES = "NoneType", "NAType", "NaTType"  # The last two are pandas's.
# The first match counts.
_TYPES_OF_CATEGORY: dict[str, tuple[type, ...]] = {
    "other": (np.timedelta64,),  # NumPy calls it an integer.
    "int": (numbers.Integral, np.bool_),
    "float": (numbers.Real, decimal.Decimal),
    "text": (str,),
    "bytes": _BYTES,
    "spelled": _STORED_AS_STR,
    "dict": (Mapping,),
    "list": (list, tuple, range),
    "image": (Image.Image,),
    "numbers": (NumberList,),
}
_NUMBER_KINDS = set(TYPES) - {"text", "json"}
_NUMERIC_DTYPE_KINDS = "biufc"  # NumPy's codes, from boolean to complex.
_DATETIME_DTYPE_KIND = "M"


def add_records(batch: Batch, records: Sequence[Mapping[Any, object]]) -> None:
    """Add a mapping for each row of the batch."""
    batch.is_schemaless = True
    _add_mappings(batch, None, batch.all_rows(), records)


def add_values(batch: Batch, key: str, nesting: Nesting, values: Sequence[object]) -> None:
    """Add a value for each item of `nesting`, under `key` or under keys that start with it."""
    batch.seen_keys.add(key)
    if batch.choices.types.get(key) == "json":
        values = [
            None if _is_null_or_nan(value) else _to_json(batch, key, nesting, item, value)
            for item, value in enumerate(values)
        ]
    if len(nesting.levels) > MAX_DEPTH or key.count("/") > MAX_DEPTH:
        column = key.partition("/")[0]
        problem = f"expected at most {MAX_DEPTH} levels. Pass {type_option(column, 'json')}."
        raise batch.error(key[:80], nesting, 0, problem)

    categories = _categories_in(values)
    if "array" in categories:
        # An array inside a list, or under a key with a requested type, is read as lists.
        as_lists = bool(nesting.levels) or key in batch.choices.types
        values = [_normalize_array(value, as_lists) for value in values]
        categories = _categories_in(values)

    if nesting.levels:
        _add_list_items(batch, key, nesting, values, categories - {"null"})
    elif categories in ({"int"}, {"text"}, {"bytes"}):  # The usual cases need no grouping.
        _add_category(batch, key, nesting, values, categories.pop())
    else:
        _add_by_category(batch, key, nesting, values)


def _add_by_category(batch: Batch, key: str, nesting: Nesting, values: Sequence[Any]) -> None:
    """Add a value for each row, one category at a time. The survey decides whether those agree."""
    items_by_category: dict[str, list[int]] = defaultdict(list)
    for item, value in enumerate(values):
        category = _category_of(value)
        if category == "float" and value != value:
            category = "nan"
        elif category == "list" and not len(value):
            category = "empty"
        items_by_category[category].append(item)
    items_by_category.pop("null", None)

    requested = batch.choices.types.get(key)
    keeps_nan = key not in batch.choices.nan_is_null and requested in (None, "float32", "float64")
    for category, items in items_by_category.items():
        rows = Nesting(nesting.rows[items])
        if category == "empty":
            batch.add_empty_lists(key, rows.enter_lists(np.zeros(len(items), np.int64)))
        elif category != "nan":
            _add_category(batch, key, rows, [values[item] for item in items], category)
        elif keeps_nan:
            batch.add_numbers(key, rows, np.full(len(items), np.nan), StatsHints(kind="nan"))


def _add_list_items(
    batch: Batch, key: str, nesting: Nesting, values: Sequence[object], categories: set[str]
) -> None:
    """Add the items of lists. They must be alike, as their order would be lost otherwise."""
    if categories == {"int", "float"}:
        categories = {"float"}
    elif categories and categories <= {"text", "bytes", "spelled"}:
        categories = {"text"}
    if len(categories) > 1:
        blamed = max(categories)
        item = next(item for item, value in enumerate(values) if _category_of(value) == blamed)
        mixed = " and ".join(sorted(categories))
        problem = f"its lists mix {mixed}. Make them alike, or pass {type_option(key, 'json')}."
        raise batch.error(key, nesting, item, problem)
    if categories not in ({"list"}, {"dict"}):  # Among those, None counts as an empty one.
        nesting = nesting.drop_nulls(np.array([value is None for value in values], bool))
        values = [value for value in values if value is not None]
    if categories:
        _add_category(batch, key, nesting, values, categories.pop())
    else:
        batch.add_empty_lists(key, nesting)


def _add_category(
    batch: Batch, key: str, nesting: Nesting, values: Sequence[Any], category: str
) -> None:
    """Add values that are all of one category."""
    requested = batch.choices.types.get(key)
    if category == "dict":
        _add_mappings(batch, key, nesting, values)
    elif category == "list":
        lists = [() if value is None else value for value in values]
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        flattened = list(itertools.chain.from_iterable(lists))
        add_values(batch, key, nesting.enter_lists(lengths), flattened)
    elif category == "numbers":
        _add_number_lists(batch, key, nesting, values)
    elif category == "array":
        encoded_values.add_arrays(batch, key, nesting, values)
    elif category == "image":
        encoded_values.add_images(batch, key, nesting, values)
    elif category in ("int", "float") and requested != "text":
        batch.add_numbers(key, nesting, _to_number_array(batch, key, nesting, values, category))
    elif category == "text" and requested in _NUMBER_KINDS:
        _add_text_as_numbers(batch, key, nesting, values)
    elif requested in _NUMBER_KINDS or (category == "other" and requested != "text"):
        expected = "numbers" if requested else "numbers, text, lists, dicts, arrays or images"
        found = f"{type(values[0]).__name__}, {values[0]!r:.40}"
        advice = f"Convert it, or store its str() with {type_option(key, 'text')}."
        raise batch.error(key, nesting, 0, f"expected {expected}, found {found}. {advice}")
    else:
        batch.add_bytes_list(key, nesting, _encode_all(batch, key, nesting, values))


def _add_number_lists(batch: Batch, key: str, nesting: Nesting, arrays: Sequence[Array]) -> None:
    """Add a `NumberList` for each row, with no Python step for each number."""
    if len({(array.dtype, array.shape[1:]) for array in arrays}) > 1:
        add_values(batch, key, nesting, [array.tolist() for array in arrays])
        return
    values = np.concatenate(arrays)
    nesting = nesting.enter_lists(np.fromiter(map(len, arrays), np.int64, len(arrays)))
    num_lists = len(values)
    for size in values.shape[1:]:
        nesting = nesting.enter_lists(np.full(num_lists, size), is_fixed=True)
        num_lists *= size
    batch.add_numbers(key, nesting, np.asarray(values).ravel())


def _add_mappings(
    batch: Batch, key: str | None, nesting: Nesting, mappings: Sequence[Mapping[Any, object] | None]
) -> None:
    """Add mappings, as a column for each of their keys. With no `key`, they are whole rows."""
    names = list(dict.fromkeys(itertools.chain.from_iterable(filter(None, mappings))))
    if key is None:
        names = [name for name in names if batch.choices.wants(str(name))]
    if len(names) > MAX_KEYS:
        raise too_many_keys_error(batch.describe_row(nesting.rows[0]), key)
    for name in names:
        values = [None if mapping is None else mapping.get(name) for mapping in mappings]
        inner_key = str(name) if key is None else f"{key}/{name}"
        add_values(batch, inner_key, nesting, values)


def _add_text_as_numbers(batch: Batch, key: str, nesting: Nesting, values: Sequence[str]) -> None:
    text = import_pyarrow().array(_encode_all(batch, key, nesting, values))
    # Imported late, because it needs pyarrow and imports this module.
    from tfbridge.tools.convert import arrow_values

    arrow_values.add_column(batch, key, text, nesting)


def _to_number_array(
    batch: Batch, key: str, nesting: Nesting, values: Sequence[Any], category: str
) -> Array:
    """Return "int" or "float" values as an array. Raise if that would change an integer."""
    try:
        if category == "int":
            return _to_integer_array(values)
        is_narrow = set(map(type, values)) <= {np.float32, np.float16}
        floats = np.array(values, np.float32 if is_narrow else np.float64)
        if key not in batch.choices.types:
            item = first_rounded_integer(values, floats)
            if item is not None:
                problem = f"no float holds {values[item]}. Keep it with {type_option(key, 'json')}."
                raise batch.error(key, nesting, item, problem)
        return floats
    except OverflowError:
        largest = max(range(len(values)), key=lambda item: abs(values[item]))
        problem = f"a number does not fit in 64 bits. Keep it with {type_option(key, 'text')}."
        raise batch.error(key, nesting, largest, problem) from None


def _to_integer_array(values: Sequence[int]) -> Array:
    # As Python ints, which raise if they overflow. NumPy's scalars would wrap around.
    integers = list(map(int, values))
    if max(integers) >= 2**63 and min(integers) >= 0:
        return np.array(integers, np.uint64)
    return np.array(integers, np.int64)


def _encode_all(batch: Batch, key: str, nesting: Nesting, values: Sequence[object]) -> list[bytes]:
    encoded: list[bytes] = []
    try:
        encoded.extend(map(_encode, values))  # After an error, its length is the bad item's index.
    except UnicodeEncodeError as error:
        found = f"half of a surrogate pair, {error.object[error.start]!a}"
        problem = f"expected Unicode text, found {found}. Remove it."
        raise batch.error(key, nesting, len(encoded), problem) from None
    return encoded


def _encode(value: object) -> bytes:
    """Return bytes as they are, and anything else as UTF-8 text."""
    if isinstance(value, str):  # Not through str(), which gives the name of an enum's member.
        return value.encode()
    if isinstance(value, _BYTES):
        return bytes(value)
    return str(value).encode()


def _to_json(batch: Batch, key: str, nesting: Nesting, item: int, value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=_to_serializable)
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        problem = f"JSON cannot hold {value!r:.40} ({error}). Convert it, or leave the column out."
        raise batch.error(key, nesting, item, problem) from None


def _to_serializable(value: Any) -> object:
    """Return a value that `json` does not know as one that it does, or raise `AttributeError`."""
    if isinstance(value, (*_STORED_AS_STR, decimal.Decimal)):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist()


def _is_null_or_nan(value: object) -> bool:
    return _category_of(value) == "null" or (isinstance(value, float) and value != value)


def _normalize_array(value: Any, as_lists: bool) -> object:
    """Return an array-like value as an array or a tensor if it is to be stored as one.

    Otherwise return it as lists, or as a scalar. Values that are not array-like stay as they are.
    """
    if _category_of(value) != "array":
        return value
    if hasattr(value, "detach"):  # A tensor. This test needs no import of torch.
        array = value
    else:
        array = np.asanyarray(value)
        if array.dtype.kind == _DATETIME_DTYPE_KIND:
            return array.astype(str).tolist()
        if array.dtype.kind not in _NUMERIC_DTYPE_KINDS:
            return array.tolist()
    if array.ndim and not as_lists and not np.ma.is_masked(array):
        return array
    return array.tolist()


def _categories_in(values: Sequence[object]) -> set[str]:
    return set(map(_category_of_type, set(map(type, values))))


def _category_of(value: object) -> str:
    value_type: type = type(value)
    return _category_of_type(value_type)


@functools.cache
def _category_of_type(value_type: type) -> str:
    if value_type.__name__ in _NULL_TYPE_NAMES:
        return "null"
    for category, types in _TYPES_OF_CATEGORY.items():
        if issubclass(value_type, types):
            return category
    if hasattr(value_type, "__array__") and not issubclass(value_type, np.generic):
        return "array"
    return "other"
