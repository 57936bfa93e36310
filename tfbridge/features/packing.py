"""Fields as bytes, record by record, so that any rows can be put together again.

A part is a uint8 array with a row of fixed width for each record, or a list of one buffer each.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Bytes, Ints, object_array, run_sums, split_runs, storage_dtype
from tfbridge.features.fields import Field, TensorSpec

Part = Any


def widths(form: TensorSpec) -> list[int | None]:
    """Return the width in bytes of each of a form's parts, or None where that varies.

    The form must not be loose bytes.
    """
    if _has_blobs(form):
        item_bytes = 8 * (len(form.shape) if form.has_variable_size else _size(form))
    else:
        item_bytes = _size(form) * _dtype(form).itemsize
    first: list[int | None] = [8 if form.depth else item_bytes]
    return first + [None] * (form.depth + _has_blobs(form))


def pack(form: TensorSpec, field: Field) -> list[Part]:
    """Split a field into parts, each of which has an entry for every record."""
    parts, counts = [], None
    for lengths in field.lengths:
        parts.append(_part(lengths, counts))
        counts = lengths if counts is None else run_sums(lengths, counts)
    if not _has_blobs(form):
        return [*parts, _part(field.values, counts)]
    if form.has_variable_size:
        sizes = np.array([item.shape for item in field.values], np.int64)
        sizes, blobs = sizes.reshape(-1, len(form.shape)), [_flat(v).data for v in field.values]
    else:
        blobs = field.values.ravel().tolist()
        sizes = np.array(list(map(len, blobs)), np.int64).reshape(field.values.shape)
    groups = split_runs(blobs, _blobs_in_rows(form, counts, len(sizes)))
    return [*parts, _part(sizes, counts), [g[0] if len(g) == 1 else b"".join(g) for g in groups]]


def unpack(form: TensorSpec, parts: Iterator[Part], may_share: bool) -> Field:
    """Rebuild a field from the next of `parts`: the reverse of `pack`.

    With `may_share`, loose arrays are views of the parts.
    """
    levels = tuple(_array(next(parts), np.int64) for _ in range(form.depth))
    if not _has_blobs(form):
        part = next(parts)
        values = _array(part, _dtype(form))
        return Field(values.reshape(-1 if levels else len(part), *form.shape), levels)
    counts = None
    for lengths in levels:
        counts = lengths if counts is None else run_sums(lengths, counts)
    sizes, rows, dtype = _array(next(parts), np.int64), next(parts), _dtype(form)
    if form.has_variable_size:
        shapes = sizes.reshape(-1, len(form.shape))
        sizes = shapes.prod(axis=1) * dtype.itemsize
    blobs = _cut(rows, _blobs_in_rows(form, counts, len(rows)), sizes)
    if not form.has_variable_size:
        return Field(object_array(list(map(bytes, blobs))).reshape(-1, *form.shape), levels)
    arrays = [np.frombuffer(b, dtype).reshape(shape) for b, shape in zip(blobs, shapes.tolist())]
    return Field(object_array(arrays if may_share else [array.copy() for array in arrays]), levels)


def _has_blobs(form: TensorSpec) -> bool:
    return form.dtype == "bytes" or form.has_variable_size


def _size(form: TensorSpec) -> int:
    return math.prod(size or 0 for size in form.shape)


def _dtype(form: TensorSpec) -> np.dtype[Any]:
    return np.dtype("uint8" if form.dtype == "bytes" else storage_dtype(form.dtype))


def _blobs_in_rows(form: TensorSpec, counts: Ints | None, num_rows: int) -> Ints:
    items = np.ones(num_rows, np.int64) if counts is None else counts
    return items if form.has_variable_size else items * _size(form)


def _flat(array: Array) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _part(array: Array, counts: Ints | None) -> Part:
    item_bytes = math.prod(array.shape[1:]) * array.itemsize
    if counts is None:
        return _flat(array).reshape(len(array), item_bytes)
    return split_runs(_flat(array).data, counts * item_bytes)


def _array(part: Part, dtype: Any) -> Array:
    if isinstance(part, list):
        part = np.frombuffer(bytearray().join(part), np.uint8)
    values: Array = _flat(part).view(dtype)
    return values


def _cut(rows: list[Any], counts: Ints, sizes: Ints) -> list[Any]:
    if (counts == 1).all():
        return rows
    blobs, remaining = [], iter(sizes.tolist())
    for row, count in zip(rows, counts.tolist()):
        cuts = [0, *itertools.accumulate(itertools.islice(remaining, count))]
        blobs += [row[start:end] for start, end in zip(cuts, cuts[1:])]
    return blobs
