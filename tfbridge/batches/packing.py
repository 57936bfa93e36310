"""Packing the many small tensors of a batch into a few, for the way to a process or to a GPU.

Each tensor costs a file descriptor on the first way and a copy on the second, whatever its size.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tfbridge.arrays import split_runs
from tfbridge.batches.dtypes import cat_on_this_thread, is_numpy_like
from tfbridge.batches.ragged import Ragged

_MIN_TENSORS = 16
_MAX_SMALL_ELEMENTS = 1 << 15  # For larger tensors, copying them twice would cost more.


class _Layout:
    """What one buffer holds. It is no tuple, so that `map_leaves` does not walk through it."""

    def __init__(self) -> None:
        # Each tensor's key, its attribute if a `Ragged` is under that key, and its shape.
        self.places: list[tuple[object, str, tuple[int, ...]]] = []
        self.sizes: list[int] = []


@dataclass
class PackedDict:
    """A dict whose small tensors are in one buffer for each dtype. It unpickles as that dict.

    `others` has all its keys, with None in place of each value that was packed.
    """

    others: dict[Any, Any]
    buffers: list[Tensor]
    layouts: list[_Layout]

    def __copy__(self) -> PackedDict:
        return PackedDict(self.others, self.buffers, self.layouts)

    def __reduce__(self) -> tuple[object, ...]:
        return _restore_dict, (self.others, self.buffers, self.layouts)


def pack(batch: Any) -> Any:
    """Return a batch with a `PackedDict` in place of each dict that has many small tensors."""
    if type(batch) in (list, tuple) and dict in map(type, batch):
        return type(batch)(map(pack, batch))
    if type(batch) is not dict or len(batch) < _MIN_TENSORS:
        return batch
    others = dict(batch)
    tensors_by_dtype = defaultdict(list)
    layouts_by_dtype: dict[torch.dtype, _Layout] = defaultdict(_Layout)
    for key, value in batch.items():
        for attribute, tensor in _small_tensors_in(value):
            others[key] = None
            layout = layouts_by_dtype[tensor.dtype]
            layout.places.append((key, attribute, tuple(tensor.shape)))
            layout.sizes.append(tensor.numel())
            tensors_by_dtype[tensor.dtype].append(tensor if tensor.ndim == 1 else tensor.view(-1))
    if sum(map(len, tensors_by_dtype.values())) < _MIN_TENSORS:
        return batch
    buffers = list(map(cat_on_this_thread, tensors_by_dtype.values()))
    return PackedDict(others, buffers, list(layouts_by_dtype.values()))


def unpack(batch: Any) -> Any:
    """Undo `pack`. The tensors are views of the buffers, wherever those now are."""
    if type(batch) in (list, tuple) and not {dict, PackedDict}.isdisjoint(map(type, batch)):
        return type(batch)(map(unpack, batch))
    if type(batch) is PackedDict:
        return _restore_dict(batch.others, batch.buffers, batch.layouts)
    return batch


def _small_tensors_in(value: object) -> list[tuple[str, Tensor]]:
    """Return the tensors that make up a value, by attribute, if all can be packed."""
    if type(value) is Tensor:
        return [("", value)] if _can_pack(value) else []
    if type(value) is Ragged and _can_pack(value.values) and _can_pack(value.lengths):
        return [("values", value.values), ("lengths", value.lengths)]
    return []


def _can_pack(tensor: Any) -> bool:
    return (
        is_numpy_like(tensor) and tensor.numel() <= _MAX_SMALL_ELEMENTS and tensor.is_contiguous()
    )


def _restore_dict(
    others: dict[Any, Any], buffers: list[Tensor], layouts: list[_Layout]
) -> dict[Any, Any]:
    batch = dict(others)
    for buffer, layout in zip(buffers, layouts):
        for (key, attribute, shape), flat in zip(layout.places, _split(buffer, layout.sizes)):
            tensor = flat if len(shape) == 1 else flat.view(shape)
            if not attribute:
                batch[key] = tensor
                continue
            if batch[key] is None:
                batch[key] = Ragged(None, None)
            setattr(batch[key], attribute, tensor)
    return batch


def _split(buffer: Tensor, sizes: list[int]) -> Iterable[Tensor]:
    if buffer.is_cpu:  # With storages of their own, or each would pickle the whole buffer.
        return map(torch.from_numpy, split_runs(buffer.numpy(), sizes))
    # "Unsafe" views do not make autograd think that one has changed when another is edited.
    return buffer.unsafe_split_with_sizes(sizes)
