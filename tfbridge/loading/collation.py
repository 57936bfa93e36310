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
from torch.utils.data._utils.collate import default_collate_fn_map  # The documented registry.

from tfbridge.errors import FeatureError
from tfbridge.loading.ragged import Ragged


class Row(torch.Tensor):
    """One example's VarLen numbers. Any operation, padding included, gives a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(torch.Tensor))

    def __deepcopy__(self, memo: Any) -> Row:
        return self.detach().clone().as_subclass(Row)


class BytesRow(list[bytes]):
    """One example's VarLen bytes."""


class BytesBlock(list[Any]):
    """One example's FixedLen bytes, where the shape is not a scalar."""


class OpenExample(dict[Any, Any]):
    """An example read with `features=None`, whose neighbours may have keys that it lacks."""


def _collate_rows(rows: Sequence[Any], **_: Any) -> Any:
    if not all(type(row) is Row for row in rows):  # The user padded the others.
        return default_collate([row.as_subclass(torch.Tensor) for row in rows])
    return Ragged(torch.cat(list(rows)), torch.tensor([len(row) for row in rows]))


def _collate_bytes_rows(rows: Sequence[Any], **_: Any) -> Ragged:
    return Ragged(
        [value for row in rows for value in row], torch.tensor([len(row) for row in rows])
    )


def _collate_as_list(items: Sequence[Any], **_: Any) -> list[Any]:
    return list(items)


def _collate_open_examples(examples: Sequence[Any], **_: Any) -> dict[Any, Any]:
    batch = {}
    for key in dict.fromkeys(key for example in examples for key in example):
        values = [example[key] for example in examples if key in example]
        if isinstance(values[0], (Row, BytesRow)):
            kinds = {str(getattr(value, "dtype", "bytes")) for value in values if len(value)}
            if len(kinds) > 1:
                raise FeatureError(
                    f"feature {key!r}: expected one dtype, found {' and '.join(sorted(kinds))}. "
                    "Name the keys you need in `features`."
                )
            # A row with no values may not know the key's dtype, so the longest one decides.
            longest = max(values, key=len)
            empty = longest[:0].as_subclass(Row) if isinstance(longest, Row) else BytesRow()
            values = [example[key] if len(example.get(key, ())) else empty for example in examples]
        else:
            values = [example[key] for example in examples]
        batch[key] = default_collate(values)
    return batch


default_collate_fn_map[Row] = _collate_rows
default_collate_fn_map[BytesRow] = _collate_bytes_rows
default_collate_fn_map[BytesBlock] = _collate_as_list
default_collate_fn_map[OpenExample] = _collate_open_examples
default_collate_fn_map.setdefault(bytes, _collate_as_list)  # torch 2.1 takes bytes for numbers.
