"""Walking the nested containers of a batch, and a list that collation does not take apart."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, MutableMapping
from typing import Any, SupportsIndex

import torch

from tfbridge.batches.markers import PickledByValue
from tfbridge.batches.ragged import Ragged
from tfbridge.pickling import pickled_publicly


@pickled_publicly
class AtomicList(list[Any]):
    """A list that is one value, and so is not taken apart."""

    def __copy__(self) -> AtomicList:
        return AtomicList(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle its tensors by value.

        An episode has thousands of tensors, which is more than a worker has descriptors.
        """

        def marked(leaf: Any) -> Any:
            is_plain = type(leaf) is torch.Tensor and leaf.layout == torch.strided
            return leaf.as_subclass(PickledByValue) if is_plain else leaf

        return AtomicList, (map_leaves(marked, list(self)),)


def map_leaves(change: Callable[[Any], Any], item: Any) -> Any:
    """Rebuild nested containers, with `change` applied to whatever has a `to` method."""
    if isinstance(item, (bytes, str)):  # First, as a batch can hold thousands.
        return item
    inside = functools.partial(map_leaves, change)
    if isinstance(item, Ragged):
        return Ragged(inside(item.values), inside(item.lengths))
    if isinstance(item, MutableMapping):
        changed = copy.copy(item)
        changed.update({key: inside(value) for key, value in item.items()})
        return changed
    if callable(getattr(item, "to", None)):
        return change(item)
    if isinstance(item, (list, tuple)):
        values = [inside(value) for value in item]
        is_named_tuple = hasattr(item, "_fields")
        return type(item)(*values) if is_named_tuple else type(item)(values)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        record = copy.copy(item)
        for field in dataclasses.fields(item):
            object.__setattr__(record, field.name, inside(getattr(item, field.name)))
        return record
    return item
