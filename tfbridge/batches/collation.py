"""Making PyTorch's `default_collate` do the right thing with our examples.

Left alone it transposes lists of bytes, drops keys that the first example lacks, and stacks
variable-length rows that happen to be equally long. So examples hold marked subclasses of
tensor, list and dict, each with its own entry in PyTorch's registry.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from tfbridge.batches.devices import each_leaf
from tfbridge.batches.ragged import LACKED_BY_NUMPY, Ragged, as_bits
from tfbridge.errors import ArgumentError, FeatureError
from tfbridge.host import upstream


class _Marked(torch.Tensor):
    """A tensor whose class says how it is collated or pickled.

    Any operation, padding or resizing included, gives a plain tensor.
    """

    __torch_function__ = upstream.plain_torch_function()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(torch.Tensor))

    def __deepcopy__(self, memo: Any) -> Any:
        return _restored(self.detach().clone(), self.dtype, type(self), vars(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle by value. PyTorch would spend a file descriptor on each, and fails on uint16."""
        content: Any = self.as_subclass(torch.Tensor)
        if self.is_cpu and not self.requires_grad:
            array = as_bits(content).numpy()
            # Built-in types, which a default torch.load takes, though not if they are empty.
            content = array.shape, array.dtype.str, bytearray(array.tobytes() or b"\0")
        return _restored, (content, self.dtype, type(self), vars(self))


class _InTransit(_Marked):
    """A tensor that is pickled by value, and arrives as a plain tensor."""


def _restored(content: Any, dtype: torch.dtype, kind: Any, attributes: dict[str, Any]) -> Any:
    """The tensor of a pickle, whose `content` is a tensor, an array or an array's arguments."""
    if not isinstance(content, torch.Tensor):
        content = torch.from_numpy(np.ndarray(*content) if isinstance(content, tuple) else content)
        content = content.view(dtype) if dtype in LACKED_BY_NUMPY else content
    tensor = content if kind is _InTransit else content.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


class Row(_Marked):
    """One example's numbers, of any length. With `padding`, a batch is padded and not ragged."""

    padding: Any = None


class Loose(_Marked):
    """One example's tensor of a shape that varies, as an image's may. A batch is a list."""


class ListRow(list[Any]):
    """A `Row` of things that no one tensor holds, such as bytes."""

    padding: Any = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return ListRow, (list(self),), vars(self)


class Whole(list[Any]):
    """A list that is one value, and so is not taken apart."""

    def __copy__(self) -> Whole:
        return Whole(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle its tensors by value.

        An episode has thousands of tensors, which is more than a worker has descriptors.
        """

        def marked(leaf: Any) -> Any:
            is_plain = type(leaf) is torch.Tensor and leaf.layout == torch.strided
            return leaf.as_subclass(_InTransit) if is_plain else leaf

        return Whole, (each_leaf(marked, list(self)),)


class OpenExample(dict[Any, Any]):
    """An example read with `features=None`, whose neighbours may have keys that it lacks."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OpenExample, (dict(self),)


def as_row(values: Any) -> Row | ListRow:
    """A `Row` of numbers, or a `ListRow` of bytes or text."""
    if isinstance(values, (list, tuple)) and values and isinstance(values[0], (bytes, str)):
        return ListRow(values)
    try:
        tensor = torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError):
        tensor = torch.tensor(0)
    if not tensor.ndim:
        raise ArgumentError(f"Ragged.row needs a tensor, an array or a list, not {values!r}")
    return tensor.as_subclass(Row)


def padded_row(values: Any, padding: int) -> Row:
    """A `Row` of a copy of an array, which is padded with this value in a batch."""
    row = torch.tensor(values).as_subclass(Row)
    row.padding = padding
    return row


def _collate_rows(rows: Sequence[Any], **_: Any) -> Any:
    if isinstance(rows[0], Row) and not all(isinstance(row, (Row, ListRow)) for row in rows):
        # The user padded the others.
        return default_collate([row.as_subclass(torch.Tensor) for row in rows])
    filled = [row for row in rows if len(row)] or rows  # An empty list does not know its dtype.
    ragged = Ragged(
        _joined(filled),
        torch.tensor([len(row) for row in rows]),
    )
    padding = getattr(rows[0], "padding", None)
    return ragged if padding is None else ragged.padded(value=padding)


def _joined(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], Ragged):
        return Ragged(_joined([p.values for p in parts]), torch.cat([p.lengths for p in parts]))
    if isinstance(parts[0], list):
        return [value for part in parts for value in part]
    return torch.cat(list(parts))


def _collate_loose(items: Sequence[Any], **_: Any) -> Any:
    if all(type(item) is Loose for item in items):
        return Whole(items)
    return default_collate([item.as_subclass(torch.Tensor) for item in items])  # Resized to fit.


def _collate_whole(items: Sequence[Any], **_: Any) -> list[Any]:
    return Whole(items) if isinstance(items[0], Whole) else list(items)


def _collate_open_examples(examples: Sequence[Any], **_: Any) -> dict[Any, Any]:
    batch = {}
    for key in dict.fromkeys(key for example in examples for key in example):
        values = [example[key] for example in examples if key in example]
        if isinstance(values[0], (Row, ListRow)):
            kinds = {str(getattr(value, "dtype", "bytes")) for value in values if len(value)}
            if len(kinds) > 1:
                raise FeatureError(
                    f"feature {key!r}: expected one dtype, found {' and '.join(sorted(kinds))}. "
                    "Name the keys you need in `features`."
                )
            # A row with no values may not know the key's dtype, so the longest one decides.
            longest = max(values, key=len)
            empty = longest[:0].as_subclass(Row) if isinstance(longest, Row) else ListRow()
            values = [example[key] if len(example.get(key, ())) else empty for example in examples]
        else:
            values = [example[key] for example in examples]
        batch[key] = default_collate(values)
    return batch


_registry = upstream.collation_registry()
_registry.update(dict.fromkeys([Row, ListRow, Ragged], _collate_rows))
_registry[Loose] = _collate_loose
_registry[Whole] = _collate_whole
_registry[OpenExample] = _collate_open_examples
_registry.setdefault(bytes, _collate_whole)  # torch 2.1 takes bytes for numbers.

if torch.__version__ >= "2.6":  # From then on, a default torch.load refuses unknown classes.
    _saved = Ragged, Row, Loose, ListRow, Whole, OpenExample, _InTransit, _restored, bytes
    torch.serialization.add_safe_globals([*_saved, (Ragged, "tfbridge.loading.ragged.Ragged")])
