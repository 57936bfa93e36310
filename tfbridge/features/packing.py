"""Packing a batch's field into bytes record by record, so that any records can be batched again.

A field is packed into *parts*, each with an entry for every record. A part is a uint8 array with
rows of a fixed width or, where the size varies, a list of buffers. The parts are, in order:

- the lengths of the lists at each level of nesting
- the values, if they are numbers of a fixed shape
- or else the sizes of the *blobs*, and then their bytes. A blob is a bytes value, or an array of
  variable size, whose shape serves as its size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Union

import numpy as np
from numpy.typing import DTypeLike

from tfbridge.arrays import Array, Bytes, Ints, object_array, run_sums, split_runs, storage_dtype
from tfbridge.example.wire import Buffer
from tfbridge.features.fields import Field, TensorSpec

Part = Union[Bytes, list[Buffer]]

_INT64_BYTES = 8


def part_widths(spec: TensorSpec) -> list[int | None]:
    """Return the width in bytes of each part, or None where that varies.

    The spec must not be that of bytes with a variable shape.
    """
    if spec.depth:
        first_width = _INT64_BYTES  # The length of the outermost list.
    elif spec.has_variable_size:
        first_width = _INT64_BYTES * len(spec.shape)
    elif spec.dtype == "bytes":
        first_width = _INT64_BYTES * _values_per_item(spec)
    else:
        first_width = _values_per_item(spec) * _numpy_dtype(spec).itemsize
    widths: list[int | None] = [first_width]
    widths += [None] * spec.depth
    if _has_blobs(spec):
        widths.append(None)
    return widths


def pack(spec: TensorSpec, field: Field) -> list[Part]:
    """Split a field into parts, each of which has an entry for every record."""
    parts = []
    counts = None
    for lengths in field.lengths:
        parts.append(_to_part(lengths, counts))
        counts = _counts_below(lengths, counts)
    if not _has_blobs(spec):
        return [*parts, _to_part(field.values, counts)]
    sizes: Ints
    if spec.has_variable_size:
        shapes = [item.shape for item in field.values]
        sizes = np.array(shapes, np.int64).reshape(-1, len(spec.shape))
        blobs = [_as_bytes(item).data for item in field.values]
    else:
        blobs = field.values.ravel().tolist()
        sizes = np.array(list(map(len, blobs)), np.int64).reshape(field.values.shape)
    blobs_by_record = split_runs(blobs, _blobs_per_record(spec, counts, len(sizes)))
    joined = [group[0] if len(group) == 1 else b"".join(group) for group in blobs_by_record]
    return [*parts, _to_part(sizes, counts), joined]


def unpack(spec: TensorSpec, parts: Iterator[Part], may_share: bool) -> Field:
    """Rebuild a field from the next few of `parts`: the reverse of `pack`.

    With `may_share`, arrays of variable size are views of the parts.
    """
    levels = tuple(_from_part(next(parts), np.int64) for _ in range(spec.depth))
    dtype = _numpy_dtype(spec)
    if not _has_blobs(spec):
        part = next(parts)
        num_items = -1 if levels else len(part)
        return Field(_from_part(part, dtype).reshape(num_items, *spec.shape), levels)

    counts = None
    for lengths in levels:
        counts = _counts_below(lengths, counts)
    sizes = _from_part(next(parts), np.int64)
    buffers = next(parts)
    assert isinstance(buffers, list)
    blob_counts = _blobs_per_record(spec, counts, len(buffers))
    if not spec.has_variable_size:
        blobs = _split_blobs(buffers, blob_counts, sizes)
        return Field(object_array(list(map(bytes, blobs))).reshape(-1, *spec.shape), levels)

    shapes = sizes.reshape(-1, len(spec.shape))
    blobs = _split_blobs(buffers, blob_counts, shapes.prod(axis=1) * dtype.itemsize)
    arrays = [
        np.frombuffer(blob, dtype).reshape(shape) for blob, shape in zip(blobs, shapes.tolist())
    ]
    if not may_share:
        arrays = [array.copy() for array in arrays]
    return Field(object_array(arrays), levels)


def _has_blobs(spec: TensorSpec) -> bool:
    return spec.dtype == "bytes" or spec.has_variable_size


def _values_per_item(spec: TensorSpec) -> int:
    """Return the product of the spec's shape, or 0 if that varies."""
    return math.prod(size or 0 for size in spec.shape)


def _numpy_dtype(spec: TensorSpec) -> np.dtype[np.generic]:
    if spec.dtype == "bytes":
        return np.dtype("uint8")
    return np.dtype(storage_dtype(spec.dtype))


def _counts_below(lengths: Ints, counts: Ints | None) -> Ints:
    """Return how many entries each record has one level down.

    It has `counts` lists at this level, or with None a single one, and those have these lengths.
    """
    if counts is None:
        return lengths
    return run_sums(lengths, counts)


def _blobs_per_record(spec: TensorSpec, item_counts: Ints | None, num_records: int) -> Ints:
    if item_counts is None:
        item_counts = np.ones(num_records, np.int64)
    if spec.has_variable_size:
        return item_counts
    return item_counts * _values_per_item(spec)


def _as_bytes(array: Array) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _to_part(array: Array, counts: Ints | None) -> Part:
    """Return an array's bytes as a part. Each record has `counts` rows of it, or with None one."""
    row_bytes = math.prod(array.shape[1:]) * array.itemsize
    if counts is None:
        return _as_bytes(array).reshape(len(array), row_bytes)
    buffers: list[Buffer] = split_runs(_as_bytes(array).data, counts * row_bytes)
    return buffers


def _from_part(part: Part, dtype: DTypeLike) -> Array:
    """Return all of a part's bytes as a flat array."""
    if isinstance(part, list):
        part = np.frombuffer(bytearray().join(part), np.uint8)
    values: Array = _as_bytes(part).view(dtype)
    return values


def _split_blobs(buffers: list[Buffer], blob_counts: Ints, blob_sizes: Ints) -> list[Buffer]:
    """Cut each record's buffer into the blobs that were joined in it."""
    if (blob_counts == 1).all():
        return buffers
    blobs = []
    remaining_sizes = iter(blob_sizes.tolist())
    for buffer, count in zip(buffers, blob_counts.tolist()):
        sizes = itertools.islice(remaining_sizes, count)
        bounds = [0, *itertools.accumulate(sizes)]
        blobs += [buffer[start:end] for start, end in zip(bounds, bounds[1:])]
    return blobs
