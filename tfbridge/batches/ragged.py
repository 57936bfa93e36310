"""A batch of rows of different lengths."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tfbridge.batches.dtypes import LACKED_BY_NUMPY, cat_on_this_thread
from tfbridge.batches.markers import as_row
from tfbridge.batches.pinning import pinned
from tfbridge.errors import ArgumentError, require_int
from tfbridge.pickling import pickled_publicly

# torch cannot index into these dtypes. Each has an integer dtype of the same size that it can.
_INDEXABLE_DTYPES = {
    **{f"torch.uint{bits}": getattr(torch, f"int{bits}") for bits in (16, 32, 64)},
    **{str(dtype): bits for dtype, bits in LACKED_BY_NUMPY.items() if dtype != torch.bfloat16},
}


@pickled_publicly
class Ragged:
    """A batch of rows of different lengths, laid end to end.

    It is deliberately no `Sequence`: PyTorch would take one apart when collating or pinning.

    Args:
        values: the values of all rows: a tensor, a list of bytes or of tensors, or for nested rows
            another `Ragged`.
        lengths: an integer tensor with the number of values in each row.
    """

    def __init__(self, values: Any, lengths: Any) -> None:
        self.values = values
        self.lengths = lengths

    @staticmethod
    def row(values: Any) -> Any:
        """Mark one example's `values` as a row, so that a batch of such rows is a `Ragged`.

        It is for a transform whose result varies in length. It takes a tensor, an array or a list
        of numbers or bytes.
        """
        return as_row(values)

    @staticmethod
    def cat(batches: Iterable[Ragged]) -> Ragged:
        """Return a new `Ragged` with the rows of each of the `batches` in turn.

        For the features of a wide record, it is much quicker than `torch.cat` of their tensors.
        """
        parts: Sequence[Ragged] = list(batches)
        if not parts:
            raise ArgumentError("Ragged.cat needs at least one Ragged")
        parts = parts[0]._merge_neighbours(parts) if isinstance(parts[0], Ragged) else parts
        for part in parts:
            if not isinstance(part, Ragged):
                raise ArgumentError(
                    f"Ragged.cat joins Ragged values, not a {type(part).__name__}. Leave out the "
                    "features that are not VarLen."
                )
        dtypes = {str(getattr(part.values, "dtype", type(part.values).__name__)) for part in parts}
        if len(dtypes) > 1:  # torch.cat would round large ids to floats.
            raise ArgumentError(
                f"Ragged.cat needs values of one type, not {' and '.join(sorted(dtypes))}. Join "
                "those of each type separately."
            )
        joined: Ragged = concatenate(parts, cat_on_this_thread)
        return joined

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int | slice) -> Any:
        """Return one row as a tensor or a list of bytes, or a slice of rows as a `Ragged`."""
        if isinstance(row, slice):
            first, stop, step = row.indices(len(self))
            if step != 1:
                raise ArgumentError(f"a Ragged is sliced with step 1, not {step}")
            return Ragged(self.values[self._bounds[first] : self._bounds[stop]], self.lengths[row])
        number = operator.index(row)
        if not -len(self) <= number < len(self):
            raise IndexError(f"row {number} is outside a Ragged of {len(self)} rows")
        number %= len(self)
        return self.values[self._bounds[number] : self._bounds[number + 1]]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        if isinstance(self.values, Ragged):
            kind = repr(self.values)
        elif _holds_tensors(self.values):
            kind = "tensors"
        else:
            kind = getattr(self.values, "dtype", "bytes")
        return f"Ragged({len(self)} rows, {len(self.values)} values of {kind})"

    def padded(self, length: int | None = None, value: Any = 0, *, truncate: bool = False) -> Any:
        """Return the rows padded to one length: a [rows, length] tensor, or lists for bytes.

        Nested rows are padded to their own longest.

        Args:
            length: the length of every row; by default the longest row's.
            value: what fills a short row. For bytes, the default means b"".
            truncate: cut a row that is longer than `length`. Otherwise it is an error.
        """
        longest = int(self.lengths.max()) if len(self) else 0
        length = longest if length is None else require_int("length", length, 0)
        if longest > length and not truncate:
            raise ArgumentError(
                f"row {int(self.lengths.argmax())} has {longest} values, more than "
                f"length={length}. Raise length, or pass truncate=True to cut long rows."
            )
        values = self.values
        if isinstance(values, Ragged):
            values = values.padded(None, value)
        if isinstance(values, list):
            filler = _filled_like(values[0] if values else b"", value or b"")
            return [(row + [filler] * length)[:length] for row in Ragged(values, self.lengths)]
        width = max(length, longest)  # Long rows are cut after they are laid out.
        shape = (len(self), width, *values.shape[1:])
        if isinstance(values, np.ndarray):
            rows = np.full(shape, value, values.dtype)
            rows[np.arange(width) < self.lengths[:, None]] = values
            return np.ascontiguousarray(rows[:, :length])
        has_value = torch.arange(width, device=self.lengths.device) < self.lengths[:, None]
        padded = values.new_full(shape, value)
        if indexable := _INDEXABLE_DTYPES.get(str(values.dtype)):
            padded.view(indexable)[has_value] = values.view(indexable)
        else:
            padded[has_value] = values
        return padded[:, :length].contiguous()

    def to(self, *args: Any, **kwargs: Any) -> Ragged:
        """Return a `Ragged` moved or cast as by `Tensor.to`, which gets `args` and `kwargs`.

        The lengths follow to the device and stay integers; bytes stay put.
        """
        values = self._map_tensors(lambda part: part.to(*args, **kwargs))
        device = self.lengths.new_empty(0).to(*args, **kwargs).device
        non_blocking = kwargs.get("non_blocking", False)
        return Ragged(values, self.lengths.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Ragged:
        """Return a `Ragged` with its tensors in pinned memory."""
        if isinstance(self.values, Ragged):
            values = self.values.pin_memory()
        else:
            values = self._map_tensors(pinned)
        return Ragged(values, pinned(self.lengths))

    @staticmethod
    def _merge_neighbours(batches: Sequence[Ragged]) -> Sequence[Ragged]:
        """Return the same rows in fewer batches, where some are known to adjoin in memory."""
        return batches

    def _map_tensors(self, change: Callable[[Any], Any]) -> Any:
        if _holds_tensors(self.values):
            return list(map(change, self.values))
        return self.values if isinstance(self.values, list) else change(self.values)

    @functools.cached_property
    def _bounds(self) -> list[int]:
        return [0, *self.lengths.cumsum(0).tolist()]


def concatenate(parts: Sequence[Any], cat: Callable[[Any], torch.Tensor] = torch.cat) -> Any:
    """Join tensors, lists or `Ragged` values end to end. `cat` joins a list of tensors."""
    if isinstance(parts[0], Ragged):
        values = concatenate([part.values for part in parts], cat)
        return Ragged(values, cat([part.lengths for part in parts]))
    if isinstance(parts[0], list):
        return [value for part in parts for value in part]
    return cat(list(parts))


def _holds_tensors(values: object) -> bool:
    return isinstance(values, list) and bool(values) and hasattr(values[0], "shape")


def _filled_like(item: object, value: bytes) -> object:
    """Return `value` in place of each bytes in an item, which may be nested lists."""
    if hasattr(item, "shape"):
        raise ArgumentError("these rows hold tensors of different shapes; resize them first")
    return [_filled_like(part, value) for part in item] if isinstance(item, list) else value
