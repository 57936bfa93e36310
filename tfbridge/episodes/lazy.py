"""The columns of large values that an `episode` function gets, read only if it insists."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Array, object_array
from tfbridge.episodes.value_readers import ValueReader
from tfbridge.errors import ArgumentError
from tfbridge.tfds.info import Shape


class Origin(NamedTuple):
    """The episode that cells belong to: its heap, and a function that reads values now."""

    heap: memoryview
    read: Callable[[ValueReader, Array], list[Any]]


class LazyColumn(np.lib.mixins.NDArrayOperatorsMixin):
    """A value for each step, left in the shard until a frame needs it.

    Indexing, `astype`, `squeeze` and arithmetic with a number give another such column. Anything
    else that NumPy does with it reads all its values at once.
    """

    def __init__(self, origin: Origin, reading: ValueReader, cells: Array) -> None:
        self.origin, self.reading, self.cells = origin, reading, cells

    def __len__(self) -> int:
        return len(self.cells)

    def __repr__(self) -> str:
        return f"<lazy column of {self.reading.column.key!r}: {self.dtype}, shape {self.shape}>"

    @property
    def shape(self) -> Shape:
        return len(self), *self.reading.form[1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(object if self.reading.form[0] == "bytes" else self.reading.form[0])

    def __getitem__(self, index: Any) -> Any:
        steps, *inner = index if isinstance(index, tuple) and index else (index,)
        if steps is Ellipsis:
            steps, inner = slice(None), [Ellipsis, *inner] if inner else []
        if isinstance(steps, numbers.Integral):
            (value,) = self.origin.read(self.reading, self.cells[[int(steps)]])
            return value[tuple(inner)] if inner else value
        if (cells := self.cells[steps]).ndim != 1:
            raise ArgumentError(
                f"expected one value of {self.reading.column.key!r} for each step, found an index "
                f"that gives {cells.shape}. For several in a frame, use windows=."
            )
        column = LazyColumn(self.origin, self.reading, cells)
        if not inner:
            return column
        if not _leaves_steps_alone(steps, inner):
            return np.asarray(self)[index]
        return column._then(operator.getitem, (), (tuple(inner),))

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a lazy column has no attribute {name!r}")
        return getattr(np.asarray(self), name)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return self._then(np.asarray, (), (np.dtype(dtype).name,))

    def squeeze(self, axis: int | None = None) -> Any:
        inner = None if axis is None else range(self.ndim)[axis] - 1
        return np.asarray(self).squeeze(0) if inner == -1 else self._then(np.squeeze, (), (inner,))

    def copy(self) -> LazyColumn:
        return LazyColumn(self.origin, self.reading, self.cells)

    def __deepcopy__(self, memo: Any) -> LazyColumn:
        return self.copy()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        values = self.origin.read(self.reading, self.cells)
        if not values:
            return np.empty([size or 0 for size in self.shape], dtype or self.dtype)
        is_alike = len({np.shape(value) for value in values}) == 1
        whole = (
            np.stack(values)
            if is_alike and not isinstance(values[0], bytes)
            else object_array(values)
        )
        return whole if dtype is None else whole.astype(dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        outs = options.get("out", ())
        others = [own for own in inputs if own is not self]
        is_plain = method == "__call__" and ufunc.nout == 1 and not ufunc.signature
        is_plain = is_plain and len(others) == len(inputs) - 1 and all(map(np.isscalar, others))
        if is_plain and options.keys() <= {"out"} and all(own is self for own in outs):
            at = next(number for number, own in enumerate(inputs) if own is self)
            changed = self._then(ufunc, inputs[:at], inputs[at + 1 :])
            if not outs:
                return changed
            self.reading = changed.reading  # As in `column /= 1000`.
            return self
        if any(isinstance(own, LazyColumn) for own in outs):
            raise ArgumentError(
                f"{self!r} can be changed in place only by a number. Assign the result instead, "
                "as in x = x - y."
            )
        arrays = (np.asarray(own) if isinstance(own, LazyColumn) else own for own in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def _then(self, function: Any, before: tuple[Any, ...], after: tuple[Any, ...]) -> Any:
        if self.dtype == object:
            raise ArgumentError(f"{self!r} holds bytes, so only its steps can be chosen")
        changed = LazyColumn(self.origin, self.reading.then(function, before, after), self.cells)
        changed.reading.form  # So that a misfit is raised in the user's own line.  # noqa: B018  # So that a mismatch is raised in the user's own line.
        return changed


def _leaves_steps_alone(steps: Any, inner: list[Any]) -> bool:
    """Whether an index does the same to each step's value as it would to all of them stacked."""
    arrays = [own for own in inner if isinstance(own, (list, tuple, range, np.ndarray))]
    has_number = any(isinstance(own, numbers.Integral) for own in inner)
    return not arrays or (len(arrays) == 1 and isinstance(steps, slice) and not has_number)
