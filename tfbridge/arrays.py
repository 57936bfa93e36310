"""The array types and the small array helpers that every layer uses.

A run is a group of consecutive items in a flat array, such as the values of one record.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]
UInts = NDArray[np.uint64]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]
Bytes = NDArray[np.uint8]

# For each torch dtype that NumPy lacks, the NumPy dtype that stores its bits.
STORED_AS = {
    "bfloat16": "int16",
    "complex32": "int32",
    "float8_e4m3fn": "uint8",
    "float8_e4m3fnuz": "uint8",
    "float8_e5m2": "uint8",
    "float8_e5m2fnuz": "uint8",
    "float8_e8m0fnu": "uint8",
}

_ALIGNMENT = 8  # NumPy copies an array that is not aligned, for each search in it.
_CHUNK_ITEMS = 1 << 16  # Work on this many stays in the processor's cache.


class ImmutableArray(Protocol):
    """An immutable array, which may be in private or in shared memory."""

    @property
    def values(self) -> Array: ...


# Builds an immutable array from a name, its number of items, and its chunks.
ArrayFactory = Callable[[str, int, Iterable[Array]], ImmutableArray]


def storage_dtype(dtype: str) -> str:
    """Return the NumPy dtype that stores values of `dtype`."""
    return STORED_AS.get(dtype, dtype)


def aligned_size(num_bytes: int) -> int:
    """Round an array's size up, so that one of any dtype can follow it in a buffer."""
    return -(-num_bytes // _ALIGNMENT) * _ALIGNMENT


def chunks(items: Any) -> Iterator[Any]:
    """Return consecutive slices of a long sequence, for work that should not copy all of it."""
    return (items[start : start + _CHUNK_ITEMS] for start in range(0, len(items), _CHUNK_ITEMS))


def digest_of(parts: Iterable[Array]) -> str:
    """Return a hash of these integers that does not depend on their dtype.

    Saved states contain it, so it must not change.
    """
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.astype("<i8").tobytes())
    return digest.hexdigest()[:32]


def index_dtype_for(largest: int) -> type[np.integer[Any]]:
    """Return uint32 if it can store the numbers from 0 to `largest`, and otherwise int64."""
    if largest < 2**32:
        return np.uint32
    return np.int64


def object_array(items: Sequence[Any]) -> Array:
    """Return a flat array of objects, even if the items are arrays of one shape."""
    return np.fromiter(items, object, len(items))


def run_bounds(counts: Any) -> Ints:
    """Return where consecutive runs of these lengths start, and where the last one ends."""
    bounds = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=bounds[1:])
    return bounds


def run_index(cuts: Ints, places: Any) -> Any:
    """Return the index of the run that contains each position in `places`.

    `cuts` is what `run_bounds` returns for the runs.
    """
    return np.searchsorted(cuts, places, "right") - 1


def run_items(starts: Array, counts: Array) -> Ints:
    """Return the index of every item in the runs that have these `starts` and `counts`."""
    bounds = run_bounds(counts)
    shifts = starts.astype(np.int64) - bounds[:-1]
    items: Ints = shifts.repeat(counts) + np.arange(bounds[-1])
    return items


def run_sums(values: Array, counts: Ints) -> Ints:
    """Return the sum of each run of `values`, for runs of the lengths `counts`."""
    cumulative_sums = run_bounds(values)
    return np.diff(cumulative_sums[run_bounds(counts)])


def split_runs(items: Any, counts: Ints | Sequence[int]) -> list[Any]:
    """Split `items` into consecutive slices of these lengths."""
    bounds = run_bounds(counts).tolist()
    return [items[start:end] for start, end in zip(bounds, bounds[1:])]


def part_bounds(count: int, parts: int) -> Ints:
    """Divide `count` items evenly. Return where each part starts, and where the last one ends.

    The longer parts come first.
    """
    part_numbers = np.arange(parts + 1)
    return part_numbers * (count // parts) + np.minimum(part_numbers, count % parts)


def part_sizes(count: int, parts: int) -> list[int]:
    """Return the size of each of the parts that `part_bounds` makes."""
    return list(map(int, np.diff(part_bounds(count, parts))))


def without_repeats(column: Array) -> Array:
    """Return only a column's first row if all its rows are the same, and otherwise all of it.

    Rows are compared by their bytes, so objects are compared by identity.
    """
    first_row = column[:1]
    if column.tobytes() == first_row.tobytes() * len(column):
        return first_row
    return column
