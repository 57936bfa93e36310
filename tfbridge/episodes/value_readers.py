"""Turning the stored bytes of one value into what a frame has: decoded, and then perhaps changed.

The changes are those that an episode function made to a lazy column, such as `depth / 1000`.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfbridge.episodes.index.schema import ENCODED, TEXT, IndexColumn
from tfbridge.episodes.index.values import decode_value
from tfbridge.features.fields import ImageDecoder
from tfbridge.images.codecs.decode import decode_with
from tfbridge.tfds.features import Item
from tfbridge.tfds.info import Shape
from tfbridge.tfds.leaves import Listed

_TRIAL_SIZES = 101, 203  # Each is tried in place of the sizes that are unknown.


class ValueType(NamedTuple):
    """The dtype and the shape of one step's value. A size that varies is None."""

    dtype: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype} of the shape {self.shape}"


class ValueReader(NamedTuple):
    """A column, and calls to make on each of its values. They are pickled, and so can be hashed."""

    column: IndexColumn
    changes: tuple[bytes, ...] = ()

    def then(
        self, function: Callable[..., object], before: tuple[object, ...], after: tuple[object, ...]
    ) -> ValueReader:
        """Return a reader that goes on to call `function(*before, value, *after)`."""
        return ValueReader(self.column, (*self.changes, pickle.dumps((function, before, after))))

    def read(self, data: memoryview, decode_image: ImageDecoder = decode_with) -> Any:
        """Return the value that has these stored bytes."""
        return self.apply_changes(decode_value(self.column, data, decode_image))

    def apply_changes(self, value: Any) -> Any:
        for function, before, after in map(pickle.loads, self.changes):
            value = function(*before, value, *after)
        return value

    @property
    def is_stored_colour(self) -> bool:
        """Whether it gives a stored image of three channels of uint8, unchanged."""
        item = self.column.item
        is_image = self.column.kind == ENCODED and item.encoding == "image"
        return is_image and (item.dtype, item.shape[2]) == ("uint8", 3) and not self.changes

    def value_type(self) -> ValueType:
        """Return the type of the values that it gives, or raise what a change raises for them."""
        if self.changes:
            return _infer_value_type(self)
        return ValueType(self.column.item.dtype, self.column.item.shape)


@functools.lru_cache(256)
def _infer_value_type(reader: ValueReader) -> ValueType:
    """Apply the changes to zeros of two sizes. A size that then differs is unknown."""
    item = reader.column.item
    results = []
    for trial_size in _TRIAL_SIZES:
        shape = [trial_size if size is None else size for size in item.shape]
        with np.errstate(all="ignore"):
            results.append(np.asarray(reader.apply_changes(np.zeros(shape, item.dtype))))
    first, second = results
    return ValueType(first.dtype.name, common_shape(first.shape, second.shape))


def common_shape(first: Shape, second: Shape) -> Shape:
    """Return the sizes on which two shapes agree, with None for the others."""
    return tuple(size if size == other else None for size, other in zip(first, second))


def without_decoding(column: IndexColumn) -> IndexColumn:
    """Return a column that gives the stored bytes of each value, if values are stored as bytes."""
    if column.kind == ENCODED:
        return column._replace(kind=TEXT, item=Item("bytes"))
    return column


# For the texts that an episode function returns, which belong to no stored column.
BYTES_READER = ValueReader(IndexColumn("", TEXT, Item("bytes"), Listed("", Item("bytes"), ())))
