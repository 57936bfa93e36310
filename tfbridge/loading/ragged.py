"""A batch of rows of different lengths."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch

from tfbridge.errors import ArgumentError, require_int


class Ragged:
    """Rows laid end to end in `values`, a tensor or a list of bytes, with their `lengths`.

    It is deliberately no `Sequence`: PyTorch would take one apart when collating or pinning.
    """

    def __init__(self, values: torch.Tensor | list[bytes], lengths: torch.Tensor) -> None:
        self.values = values
        self.lengths = lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int | slice) -> Any:
        """One row as a tensor or a list of bytes, or a slice of rows as a `Ragged`."""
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
        kind = "bytes" if isinstance(self.values, list) else self.values.dtype
        return f"Ragged({len(self)} rows, {len(self.values)} values of {kind})"

    def padded(self, length: int | None = None, value: Any = 0, *, truncate: bool = False) -> Any:
        """Return a [rows, length] tensor; for bytes, a list of lists, padded by default with b"".

        `length` defaults to the longest row's. A longer row is an error unless `truncate` is set.
        """
        longest = int(self.lengths.max()) if len(self) else 0
        length = longest if length is None else require_int("length", length, 0)
        if longest > length and not truncate:
            raise ArgumentError(
                f"row {int(self.lengths.argmax())} has {longest} values, more than "
                f"length={length}. Raise length, or pass truncate=True to cut long rows."
            )
        if isinstance(self.values, list):
            return [(row + [value or b""] * length)[:length] for row in self]
        width = max(length, longest)
        filled = torch.arange(width, device=self.lengths.device) < self.lengths[:, None]
        rows = self.values.new_full((len(self), width, *self.values.shape[1:]), value)
        rows[filled] = self.values
        return rows[:, :length].contiguous()

    def to(self, *args: Any, **kwargs: Any) -> Ragged:
        """Like `Tensor.to`. The lengths follow to the device and stay integers; bytes stay put."""
        if isinstance(self.values, list):
            values, device = self.values, torch.empty(0).to(*args, **kwargs).device
        else:
            moved = self.values.to(*args, **kwargs)
            values, device = moved, moved.device  # type: ignore[assignment]
        non_blocking = kwargs.get("non_blocking", False)
        return Ragged(values, self.lengths.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Ragged:
        values = self.values if isinstance(self.values, list) else self.values.pin_memory()
        return Ragged(values, self.lengths.pin_memory())

    @functools.cached_property
    def _bounds(self) -> list[int]:
        return [0, *self.lengths.cumsum(0).tolist()]
