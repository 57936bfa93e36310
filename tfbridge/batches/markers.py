"""Subclasses of tensor, list and dict that mark how a part of an example is collated or pickled.

`collation.py` registers each with PyTorch's `default_collate`.
"""

from __future__ import annotations

from typing import Any, SupportsIndex

import numpy as np
import torch

from tfbridge.batches.dtypes import LACKED_BY_NUMPY, as_bits
from tfbridge.errors import ArgumentError
from tfbridge.host import upstream
from tfbridge.pickling import pickled_publicly


class _Marked(torch.Tensor):
    """A tensor whose class says how it is collated or pickled.

    Any operation, padding or resizing included, gives a plain tensor.
    """

    __torch_function__ = upstream.plain_torch_function()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(torch.Tensor))

    def __deepcopy__(self, memo: object) -> object:
        return restore_tensor(self.detach().clone(), self.dtype, type(self), vars(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle by value. PyTorch would spend a file descriptor on each, and fails on uint16."""
        content: Any = self.as_subclass(torch.Tensor)
        if self.is_cpu and not self.requires_grad:
            array = as_bits(content).numpy()
            # A default torch.load takes these built-in types, but not an empty bytearray.
            content = array.shape, array.dtype.str, bytearray(array.tobytes() or b"\0")
        return restore_tensor, (content, self.dtype, type(self), vars(self))


@pickled_publicly
class PickledByValue(_Marked):
    """A tensor that is pickled by value, and arrives as a plain tensor."""


@pickled_publicly
def restore_tensor(content: Any, dtype: torch.dtype, kind: Any, attributes: dict[str, Any]) -> Any:
    """Rebuild a pickled tensor. `content` is a tensor, an array, or the arguments of an array."""
    if isinstance(content, tuple):
        content = np.ndarray(*content)
    if isinstance(content, np.ndarray):
        content = torch.from_numpy(content)
        if dtype in LACKED_BY_NUMPY:
            content = content.view(dtype)
    tensor = content if kind is PickledByValue else content.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


@pickled_publicly
class Row(_Marked):
    """One example's numbers, of any length. With `padding`, a batch is padded and not ragged."""

    padding: Any = None


@pickled_publicly
class VariableSizeTensor(_Marked):
    """One example's tensor of a shape that varies, as an image's may. A batch is a list."""


@pickled_publicly
class ListRow(list[Any]):
    """A `Row` of things that no one tensor holds, such as bytes."""

    padding: Any = None

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return ListRow, (list(self),), vars(self)


@pickled_publicly
class OpenExample(dict[Any, Any]):
    """An example read with `features=None`, whose neighbours may have keys that it lacks."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return OpenExample, (dict(self),)


def as_row(values: object) -> Row | ListRow:
    """Return a `Row` of numbers, or a `ListRow` of bytes or text."""
    if isinstance(values, (list, tuple)) and values and isinstance(values[0], (bytes, str)):
        return ListRow(values)
    try:
        tensor = torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError):
        tensor = torch.tensor(0)
    if not tensor.ndim:
        raise ArgumentError(f"Ragged.row needs a tensor, an array or a list, not {values!r}")
    return tensor.as_subclass(Row)


def padded_row(values: object, padding: int) -> Row:
    """Return a copy of an array as a `Row`, which is padded with this value in a batch."""
    row = torch.tensor(values).as_subclass(Row)
    row.padding = padding
    return row
