"""Turning the batch of `write_batch` into the encoder's columns.

Each row is stored exactly as `write` would store it. Values are typed `Any`, as users may pass
anything, and a `Ragged` is recognised by its attributes, so that torch need not be imported.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Ints, object_array, run_bounds, run_items
from tfbridge.backends.protocols import NO_DATA, NO_NUMBERS, OutColumn
from tfbridge.errors import ArgumentError
from tfbridge.example.encode import FlatValues, tensor_to_numpy, unspoiled_values

_NUMBER_KINDS = "biuf"


class BatchColumns(NamedTuple):
    """A batch that is ready for the encoder, with the dtype of each key that is not all null."""

    columns: list[OutColumn]
    num_rows: int
    dtypes: dict[str, str]


def batch_columns(batch: Mapping[str, Any], valid: Any) -> BatchColumns:
    """Return the columns of the rows that are `valid`, or of all if that is None."""
    rows = _valid_rows(valid, _count_rows(batch))
    columns = []
    dtypes = {}
    for key, values in batch.items():
        try:
            key_columns = _columns_of_key(key, values, rows)
            if dtype := _common_dtype(key_columns):
                dtypes[key] = dtype
        except (ArgumentError, UnicodeEncodeError) as error:
            raise ArgumentError(f"cannot encode feature {key!r}: {error}") from None
        columns += key_columns
    return BatchColumns(columns, len(rows), dtypes)


def _count_rows(batch: object) -> int:
    """Return the number of rows, or raise unless every key has that many."""
    if not isinstance(batch, Mapping) or not batch:
        raise ArgumentError(
            f"a batch is a dict from keys to a value for each row, not {batch!r:.60}. Under "
            'remainder="mask", call write_batch(batch, valid).'
        )
    first_key = next(iter(batch))
    for key, values in batch.items():
        if not isinstance(key, str):
            raise ArgumentError(f"feature keys must be str, not {key!r}")
        has_rows = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
        if not has_rows or isinstance(values, (str, bytes, bytearray, Mapping)):
            raise ArgumentError(
                f"feature {key!r}: expected a tensor, array, Ragged or list with a value for each "
                f"row, found {values!r:.40}. Repeat a single value, and flatten a dict."
            )
        if len(values) != len(batch[first_key]):
            raise ArgumentError(
                f"feature {key!r} has {len(values)} rows, and {first_key!r} has "
                f"{len(batch[first_key])}. Give every key the same rows."
            )
    return len(batch[first_key])


def _valid_rows(valid: Any, num_rows: int) -> Ints:
    if valid is None:
        return np.arange(num_rows)
    mask = np.asarray(tensor_to_numpy(valid))
    if mask.shape != (num_rows,) or (num_rows and mask.dtype != bool):
        raise ArgumentError(
            f"valid must have a bool for each of the {num_rows} rows, not {mask.dtype} of the "
            f"shape {mask.shape}"
        )
    return np.flatnonzero(mask)


def _columns_of_key(key: str, values: Any, rows: Ints) -> list[OutColumn]:
    """Return the columns of these rows of a key: one for each dtype among them."""
    if hasattr(values, "lengths"):
        return _ragged_columns(key, values, rows)
    if hasattr(values, "__array__"):
        values = np.asarray(tensor_to_numpy(values))
        if values.dtype.kind in _NUMBER_KINDS:
            counts = np.full(len(rows), math.prod(values.shape[1:]))
            return [_column_of_all(key, counts, _take(values, rows))]
    items = _take(object_array(list(values)), rows).tolist()
    types = set(map(type, items))
    if types <= {int, float, bool} or types <= {str, bytes}:
        return [_column_of_all(key, np.ones(len(rows), np.int64), items)]
    return _columns_row_by_row(key, items, rows)


def _ragged_columns(key: str, ragged: Any, rows: Ints) -> list[OutColumn]:
    if hasattr(ragged.values, "lengths"):
        raise ArgumentError(
            "an Example has only flat lists, and this Ragged is nested. Write its rows' values, "
            "and their lengths under another key."
        )
    lengths = np.asarray(tensor_to_numpy(ragged.lengths), np.int64)
    bounds = run_bounds(lengths)
    if bounds[-1] != len(ragged.values) or (lengths < 0).any():
        raise ArgumentError(f"the lengths do not add up to the {len(ragged.values)} values")
    if isinstance(ragged.values, list):
        # As arrays, because an empty list would have no dtype.
        items = [object_array(ragged.values[bounds[row] : bounds[row + 1]]) for row in rows]
        return _columns_row_by_row(key, items, rows)
    values = np.asarray(tensor_to_numpy(ragged.values))
    if len(rows) < len(lengths):
        values = values[run_items(bounds[rows], lengths[rows])]
    return [_column_of_all(key, lengths[rows] * math.prod(values.shape[1:]), values)]


def _take(values: Any, rows: Ints) -> Any:
    """Return these rows of an array, with no copy if they are all."""
    if len(rows) == len(values):
        return values
    return values[rows]


def _columns_row_by_row(key: str, items: Sequence[object], rows: Ints) -> list[OutColumn]:
    """Return the columns of a value for each row, which may be None or a list of any length."""
    records_by_dtype: dict[str | None, dict[int, Any]] = {}
    for record, (row, item) in enumerate(zip(rows.tolist(), items)):
        try:
            dtype, values = unspoiled_values(item)
        except ArgumentError as error:
            raise ArgumentError(f"row {row}: {error}") from None
        records_by_dtype.setdefault(dtype, {})[record] = values
    columns = []
    for dtype, records in records_by_dtype.items():
        parts = list(records.values())
        counts = np.array(list(map(len, parts)))
        joined: FlatValues
        if dtype in ("int64", "float32"):
            joined = np.concatenate(parts)
        else:
            joined = list(itertools.chain.from_iterable(parts))
        columns.append(_column(key, dtype, np.array(list(records)), counts, joined))
    return columns


def _column_of_all(key: str, counts: Ints, values: object) -> OutColumn:
    """Return the column in which every record has values, as many as `counts` says."""
    dtype, flat_values = unspoiled_values(values)
    return _column(key, dtype, np.arange(len(counts)), counts, flat_values)


def _column(key: str, dtype: str | None, rows: Ints, counts: Ints, values: FlatValues) -> OutColumn:
    if isinstance(values, list):
        bounds = run_bounds(list(map(len, values)))
        data = np.frombuffer(b"".join(values), np.uint8)
        return OutColumn(key, dtype, rows, counts, bounds, data)
    if dtype == "float32":
        data = np.ascontiguousarray(values, "<f4").view(np.uint8)
        return OutColumn(key, dtype, rows, counts, NO_NUMBERS, data)
    return OutColumn(key, dtype, rows, counts, values, NO_DATA)


def _common_dtype(columns: Sequence[OutColumn]) -> str | None:
    """Return the dtype of a key's columns, or None if all are null. Raise if they differ."""
    dtypes = [column.dtype for column in columns if column.dtype and not _is_null(column)]
    if len(dtypes) > 1:
        raise ArgumentError(
            f"its rows mix {' and '.join(dtypes)}, so no one spec could read it. Give a key one "
            "type, and None for a missing value."
        )
    return dtypes[0] if dtypes else None


def _is_null(column: OutColumn) -> bool:
    """Return whether each row is one empty bytes value, which stands for a null among numbers."""
    return column.dtype == "bytes" and not len(column.data) and bool((column.counts == 1).all())
