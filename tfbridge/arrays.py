"""The array types and the small array helpers that every layer uses."""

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

# The dtypes of torch that NumPy lacks, and those that hold their bits.
_EIGHT_BITS = "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"
STORED_AS = {"bfloat16": "int16", "complex32": "int32"}
STORED_AS.update({f"float8_{kind}": "uint8" for kind in _EIGHT_BITS})

_CHUNK = 1 << 16  # Work on this many stays in the processor's cache.


class Held(Protocol):
    """An array that never changes, wherever it is held."""

    @property
    def values(self) -> Array: ...


Hold = Callable[[str, int, Iterable[Array]], Held]  # From a name, a size and the chunks.


def storage_dtype(dtype: str) -> str:
    """The NumPy dtype that holds `dtype`."""
    return STORED_AS.get(dtype, dtype)


def chunks(items: Any) -> Iterator[Any]:
    """Consecutive slices of a long sequence, for work that should not copy all of it."""
    return (items[at : at + _CHUNK] for at in range(0, len(items), _CHUNK))


def digest_of(parts: Iterable[Array]) -> str:
    """A hash of these integers, whatever their dtype. Saved states hold it."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.astype("<i8").tobytes())
    return digest.hexdigest()[:32]


def narrowest(largest: int) -> type[np.integer[Any]]:
    """The dtype for numbers from 0 to `largest`."""
    return np.uint32 if largest < 2**32 else np.int64


def object_array(items: Sequence[Any]) -> Array:
    """A flat array of objects, even where they are arrays of one shape."""
    return np.fromiter(items, object, len(items))


def run_bounds(counts: Any) -> Ints:
    """Where runs of these lengths start when laid end to end, and where the last one ends."""
    ends = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=ends[1:])
    return ends


def run_index(cuts: Ints, places: Any) -> Any:
    """The number of the run that holds each place, given the runs' `run_bounds`."""
    return np.searchsorted(cuts, places, "right") - 1


def run_sums(values: Array, counts: Ints) -> Ints:
    """The total of each run of `counts` values."""
    return np.diff(run_bounds(values)[run_bounds(counts)])


def split_runs(items: Any, counts: Ints) -> list[Any]:
    """`items` cut into consecutive slices of these lengths."""
    cuts = run_bounds(counts).tolist()
    return [items[start:end] for start, end in zip(cuts, cuts[1:])]


def part_bounds(count: int, parts: int) -> Ints:
    """Where each part starts, and where the last ends. The longer parts come first."""
    numbers = np.arange(parts + 1)
    return numbers * (count // parts) + np.minimum(numbers, count % parts)


def part_sizes(count: int, parts: int) -> list[int]:
    return list(map(int, np.diff(part_bounds(count, parts))))


def without_repeats(column: Array) -> Array:
    """A column's first row if all rows have the same bytes, or objects; otherwise all of it."""
    return column[:1] if column.tobytes() == column[:1].tobytes() * len(column) else column
