"""Making PyTorch's `default_collate` do the right thing with our examples.

Left alone it transposes lists of bytes, drops keys that the first example lacks, and stacks
variable-length rows that happen to be equally long. So examples hold marked subclasses of
tensor, list and dict, each with its own entry in PyTorch's registry.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from tfbridge import moved
from tfbridge.batches.markers import (
    ListRow,
    OpenExample,
    PickledByValue,
    Row,
    VariableSizeTensor,
    restore_tensor,
)
from tfbridge.batches.nesting import AtomicList
from tfbridge.batches.ragged import Ragged, concatenate
from tfbridge.errors import FeatureError
from tfbridge.host import upstream


def _collate_rows(rows: Sequence[Any], **_: object) -> Any:
    if isinstance(rows[0], Row) and not all(isinstance(row, (Row, ListRow)) for row in rows):
        # The user padded the others.
        return default_collate([row.as_subclass(torch.Tensor) for row in rows])
    filled = [row for row in rows if len(row)] or rows  # An empty list does not know its dtype.
    ragged = Ragged(concatenate(filled), torch.tensor([len(row) for row in rows]))
    padding = getattr(rows[0], "padding", None)
    return ragged if padding is None else ragged.padded(value=padding)


def _collate_variable_size(items: Sequence[Any], **_: object) -> Any:
    if all(type(item) is VariableSizeTensor for item in items):
        return AtomicList(items)
    return default_collate([item.as_subclass(torch.Tensor) for item in items])  # Resized to fit.


def _collate_as_list(items: Sequence[object], **_: object) -> list[Any]:
    return AtomicList(items) if isinstance(items[0], AtomicList) else list(items)


def _collate_open_examples(examples: Sequence[OpenExample], **_: object) -> dict[object, object]:
    """Collate every key that any example has. An example that lacks a row gets an empty one."""
    batch = {}
    for key in dict.fromkeys(key for example in examples for key in example):
        present = [example[key] for example in examples if key in example]
        if isinstance(present[0], (Row, ListRow)):
            empty = _empty_row_like(key, present)
            values = [example[key] if len(example.get(key, ())) else empty for example in examples]
        else:
            values = [example[key] for example in examples]
        batch[key] = default_collate(values)
    return batch


def _empty_row_like(key: object, rows: Sequence[Any]) -> Row | ListRow:
    """Return an empty row of the dtype that these have. Raise if they have several."""
    dtypes = {str(getattr(row, "dtype", "bytes")) for row in rows if len(row)}
    if len(dtypes) > 1:
        raise FeatureError(
            f"feature {key!r}: expected one dtype, found {' and '.join(sorted(dtypes))}. "
            "Name the keys you need in `features`."
        )
    longest = max(rows, key=len)  # A row with no values may not know the key's dtype.
    return longest[:0].as_subclass(Row) if isinstance(longest, Row) else ListRow()


_registry = upstream.collation_registry()
_registry.update(dict.fromkeys([Row, ListRow, Ragged], _collate_rows))
_registry[VariableSizeTensor] = _collate_variable_size
_registry[AtomicList] = _collate_as_list
_registry[OpenExample] = _collate_open_examples
_registry.setdefault(bytes, _collate_as_list)  # torch 2.1 takes bytes for numbers.

if torch.__version__ >= "2.6":  # From then on, a default torch.load refuses unknown classes.
    _MARKERS = Row, VariableSizeTensor, ListRow, AtomicList, OpenExample, PickledByValue
    for _saved in (Ragged, restore_tensor, *_MARKERS):
        torch.serialization.add_safe_globals(moved.with_old_names(_saved))
    torch.serialization.add_safe_globals([bytes])

moved.keep_old_names(__name__)
