"""The columns of large values that an `episode` function gets, which are read only on demand.

Such a column holds a cell for each step, which says where the value's bytes are.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tfbridge.arrays import Array, object_array
from tfbridge.episodes.value_readers import ValueReader
from tfbridge.errors import ArgumentError
from tfbridge.tfds.info import Shape


class EpisodeData(NamedTuple):
    """Access to the values that one episode's cells point to.

    Attributes:
        heap: the bytes of its small values.
        read: returns the decoded values of some cells.
    """

    heap: memoryview
    read: Callable[[ValueReader, Array], list[Any]]


class LazyColumn(np.lib.mixins.NDArrayOperatorsMixin):
    """A value for each step, left in the shard until a frame needs it.

    Indexing, `astype`, `squeeze` and arithmetic with a number give another such column. Anything
    else that NumPy does with it reads all its values at once.
    """

    def __init__(self, episode: EpisodeData, reader: ValueReader, cells: Array) -> None:
        self.episode = episode
        self.reader = reader
        self.cells = cells

    def __len__(self) -> int:
        return len(self.cells)

    def __repr__(self) -> str:
        return f"<lazy column of {self.reader.column.key!r}: {self.dtype}, shape {self.shape}>"

    @property
    def shape(self) -> Shape:
        return len(self), *self.reader.value_type().shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        name = self.reader.value_type().dtype
        return np.dtype(object if name == "bytes" else name)

    def __getitem__(self, index: Any) -> Any:
        step_index, value_index = _split_index(index)
        if isinstance(step_index, numbers.Integral):
            (value,) = self.episode.read(self.reader, self.cells[[int(step_index)]])
            return value[value_index] if value_index else value
        cells = self.cells[step_index]
        if cells.ndim != 1:
            raise ArgumentError(
                f"expected one value of {self.reader.column.key!r} for each step, found an index "
                f"that gives {cells.shape}. For several in a frame, use windows=."
            )
        column = LazyColumn(self.episode, self.reader, cells)
        if not value_index:
            return column
        if not _can_index_each_value(step_index, value_index):
            return np.asarray(self)[index]
        return column._defer(operator.getitem, after=(value_index,))

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a lazy column has no attribute {name!r}")
        return getattr(np.asarray(self), name)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> LazyColumn:
        return self._defer(np.asarray, after=(np.dtype(dtype).name,))

    def squeeze(self, axis: int | None = None) -> LazyColumn | Array:
        if axis is None:
            return self._defer(np.squeeze, after=(None,))
        axis = range(self.ndim)[axis]  # Checked, and counted from the front.
        if axis == 0:
            return np.asarray(self).squeeze(0)
        return self._defer(np.squeeze, after=(axis - 1,))

    def copy(self) -> LazyColumn:
        return LazyColumn(self.episode, self.reader, self.cells)

    def __deepcopy__(self, memo: object) -> LazyColumn:
        return self.copy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        values = self.episode.read(self.reader, self.cells)
        if not values:
            return np.empty([size or 0 for size in self.shape], dtype or self.dtype)
        has_one_shape = len({np.shape(value) for value in values}) == 1
        if has_one_shape and not isinstance(values[0], bytes):
            array = np.stack(values)
        else:
            array = object_array(values)
        if dtype is None:
            return array
        return array.astype(dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        outputs = options.get("out", ())
        can_defer = (
            self._is_arithmetic_with_scalars(ufunc, method, inputs)
            and options.keys() <= {"out"}
            and all(output is self for output in outputs)
        )
        if can_defer:
            position = next(i for i, operand in enumerate(inputs) if operand is self)
            changed = self._defer(ufunc, before=inputs[:position], after=inputs[position + 1 :])
            if not outputs:
                return changed
            self.reader = changed.reader  # As in `column /= 1000`.
            return self
        if any(isinstance(output, LazyColumn) for output in outputs):
            raise ArgumentError(
                f"{self!r} can be changed in place only by a number. Assign the result instead, "
                "as in x = x - y."
            )
        return getattr(ufunc, method)(*map(_read_if_lazy, inputs), **options)

    def _is_arithmetic_with_scalars(
        self, ufunc: np.ufunc, method: str, inputs: tuple[object, ...]
    ) -> bool:
        """Return whether a call is elementwise, on this column once and otherwise on scalars."""
        if method != "__call__" or ufunc.nout != 1 or ufunc.signature:
            return False
        others = [operand for operand in inputs if operand is not self]
        return len(others) == len(inputs) - 1 and all(map(np.isscalar, others))

    def _defer(
        self,
        function: Callable[..., object],
        before: tuple[object, ...] = (),
        after: tuple[object, ...] = (),
    ) -> LazyColumn:
        """Return the column whose values will be `function(*before, value, *after)`."""
        if self.dtype == object:
            raise ArgumentError(f"{self!r} holds bytes, so only its steps can be chosen")
        reader = self.reader.then(function, before, after)
        reader.value_type()  # If the call does not suit the values, this raises in the user's line.
        return LazyColumn(self.episode, reader, self.cells)


def _read_if_lazy(operand: object) -> object:
    if isinstance(operand, LazyColumn):
        return np.asarray(operand)
    return operand


def _split_index(index: Any) -> tuple[Any, tuple[object, ...]]:
    """Split an index into the part for the axis of steps, and the part for each step's value."""
    if not (isinstance(index, tuple) and index):
        index = (index,)
    if index[0] is not Ellipsis:
        return index[0], tuple(index[1:])
    if len(index) == 1:
        return slice(None), ()
    return slice(None), tuple(index)


def _can_index_each_value(step_index: object, value_index: tuple[object, ...]) -> bool:
    """Return whether an index does to each step's value what it would do to them all, stacked.

    It need not, because NumPy broadcasts the arrays and the integers of an index together.
    """
    num_arrays = sum(isinstance(part, (list, tuple, range, np.ndarray)) for part in value_index)
    if num_arrays == 0:
        return True
    has_integer = any(isinstance(part, numbers.Integral) for part in value_index)
    return num_arrays == 1 and isinstance(step_index, slice) and not has_integer
