"""How the bytes of a cell become a value: as a stored column's do, and then with some changes."""

from __future__ import annotations

import functools
import pickle
from typing import Any, NamedTuple

import numpy as np

from tfbridge.episodes.index.schema import ENCODED, TEXT, IndexColumn
from tfbridge.episodes.index.values import value_of
from tfbridge.features.fields import ImageDecoder
from tfbridge.images.codecs.decode import decode_with
from tfbridge.tfds.features import Item
from tfbridge.tfds.info import Shape
from tfbridge.tfds.leaves import Listed

_TRIED_SIZES = 101, 203  # For sizes that are unknown. What differs between the two stays so.


class ValueReader(NamedTuple):
    """A column, and calls to make on each of its values. They are pickled, and so can be hashed."""

    column: IndexColumn
    changes: tuple[bytes, ...] = ()

    def then(self, function: Any, before: tuple[Any, ...], after: tuple[Any, ...]) -> ValueReader:
        """The reading that ends with `function(*before, value, *after)`."""
        return ValueReader(self.column, (*self.changes, pickle.dumps((function, before, after))))

    def value(self, data: memoryview, decode_image: ImageDecoder = decode_with) -> Any:
        return self.changed(value_of(self.column, data, decode_image))

    def changed(self, value: Any) -> Any:
        for function, before, after in map(pickle.loads, self.changes):
            value = function(*before, value, *after)
        return value

    @property
    def is_stored_colour(self) -> bool:
        """Whether it gives a stored image of three channels of uint8, unchanged."""
        item = self.column.item
        is_image = self.column.kind == ENCODED and item.encoding == "image"
        return is_image and (item.dtype, item.shape[2]) == ("uint8", 3) and not self.changes

    @property
    def form(self) -> tuple[str, Shape]:
        """The dtype and the shape of its values. Raises what the changes raise for such values."""
        return _form(self) if self.changes else (self.column.item.dtype, self.column.item.shape)


@functools.lru_cache(256)
def _form(reading: ValueReader) -> tuple[str, Shape]:
    dtype, shape = reading.column.item.dtype, reading.column.item.shape
    sizes = ([tried if own is None else own for own in shape] for tried in _TRIED_SIZES)
    with np.errstate(all="ignore"):
        first, second = (np.asarray(reading.changed(np.zeros(own, dtype))) for own in sizes)
    return first.dtype.name, tuple(a if a == b else None for a, b in zip(first.shape, second.shape))


def undecoded(column: IndexColumn) -> IndexColumn:
    """A column that gives the stored bytes of each value, if that is how they are stored."""
    return column._replace(kind=TEXT, item=Item("bytes")) if column.kind == ENCODED else column


BYTES = ValueReader(IndexColumn("", TEXT, Item("bytes"), Listed("", Item("bytes"), ())))
