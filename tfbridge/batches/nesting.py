"""Walking the nested containers of a batch, and a list that collation does not take apart."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any, SupportsIndex

import torch

from tfbridge.batches.markers import PickledByValue
from tfbridge.batches.ragged import Ragged
from tfbridge.batches.ragged_parts import Block, RaggedPart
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
    """Rebuild nested containers, with `change` applied to whatever has a `to` method.

    It must keep a tensor's shape, because the parts of a block are changed as one.
    """
    return _LeafMap(change).apply(item)


class _LeafMap:
    def __init__(self, change: Callable[[Any], Any]) -> None:
        self._change = change
        self._changed_blocks: dict[Block, Block] = {}

    def apply(self, item: Any) -> Any:
        if isinstance(item, (bytes, str)):  # First, as a batch can hold thousands.
            return item
        if type(item) is RaggedPart:
            return self._changed_block(item.block).part(item.index)
        if isinstance(item, Ragged):
            return Ragged(self.apply(item.values), self.apply(item.lengths))
        if isinstance(item, MutableMapping):
            changed = copy.copy(item)
            changed.update({key: self.apply(value) for key, value in item.items()})
            return changed
        if callable(getattr(item, "to", None)):
            return self._change(item)
        if isinstance(item, (list, tuple)):
            values = list(map(self.apply, item))
            is_named_tuple = hasattr(item, "_fields")
            return type(item)(*values) if is_named_tuple else type(item)(values)
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            record = copy.copy(item)
            for field in dataclasses.fields(item):
                object.__setattr__(record, field.name, self.apply(getattr(item, field.name)))
            return record
        return item

    def _changed_block(self, block: Block) -> Block:
        if block not in self._changed_blocks:
            values = self._change(block.values)
            lengths = self._change(block.lengths)
            self._changed_blocks[block] = block.with_tensors(values, lengths)
        return self._changed_blocks[block]
