"""From a tree and its fields to what users see: one batch, or single examples."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from tfbridge.arrays import STORED_AS, Array, runs, sums
from tfbridge.batches.collation import ListRow, Loose, Row, Whole
from tfbridge.batches.ragged import Ragged
from tfbridge.errors import ArgumentError, FeatureError
from tfbridge.features.fields import Episode, Field, Form, Leaf, leaves_of

Fields = Mapping[Leaf, Field]

# Before 2.3, torch has no unsigned type but uint8.
_WIDENED = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}
_WIDENED = {name: wider for name, wider in _WIDENED.items() if not hasattr(torch, name)}


def batch_of(tree: Any, fields: Fields, size: int) -> Any:
    """Return `size` records as one batch, nested as `tree` is."""
    if isinstance(tree, dict):
        return {name: batch_of(branch, fields, size) for name, branch in tree.items()}
    if isinstance(tree, tuple):
        return tuple(batch_of(branch, fields, size) for branch in tree)
    if isinstance(tree, Episode):
        return Whole(examples_of(tree, fields, size))
    form, field = tree.form, fields[tree]
    if form.batching == "stacked":
        return _stacked(tree, field)
    whole = _nested(form, field)
    return whole.padded(value=form.padding) if form.batching == "padded" else whole


def examples_of(tree: Any, fields: Fields, size: int, level: int = 0) -> list[Any]:
    """Return the `size` entries at a level of lists, each nested as `tree` is.

    Level 0 holds the records.
    """
    if isinstance(tree, (dict, tuple)):
        branches = tree.values() if isinstance(tree, dict) else tree
        columns = [examples_of(branch, fields, size, level) for branch in branches]
        rows = list(zip(*columns)) if columns else [()] * size
        return [dict(zip(tree, row)) for row in rows] if isinstance(tree, dict) else rows
    if isinstance(tree, Episode):
        counts = fields[next(leaves_of(tree))].lengths[level]
        steps = examples_of(tree.step, fields, int(counts.sum()), level + 1)
        return list(map(Whole, runs(steps, counts)))
    values, lengths, _ = fields[tree]
    return _rows(tree.form, Field(values, lengths[level:]))


def _rows(form: Form, field: Field) -> list[Any]:
    values, lengths, _ = field
    if not lengths:
        return _items(form, values)
    if len(lengths) > 1:
        return [_nested(form, row) for row in _split(field)]
    if values.dtype != object:
        rows: list[Any] = tensors_of(form, runs(values, lengths[0]))
        if form.batching == "stacked":
            return rows
        rows = [row.as_subclass(Row) for row in rows]
    elif form.batching == "stacked":
        return [row[0] if len(row) == 1 else Whole(row) for row in runs(values, lengths[0])]
    else:
        rows = list(map(ListRow, runs(_items(form, values), lengths[0])))
    for row in rows if form.batching == "padded" else ():
        row.padding = form.padding
    return rows


def _split(field: Field) -> list[Field]:
    """Cut a field of nested lists into one field for each of its outermost lists."""
    counts, levels = field.lengths[0], []
    for lengths in field.lengths[1:]:
        levels.append(runs(lengths, counts))
        counts = sums(lengths, counts)
    return [Field(row, tuple(own)) for row, *own in zip(runs(field.values, counts), *levels)]


def _items(form: Form, values: Array) -> list[Any]:
    if form.dtype == "bytes" and not form.shape:
        return list(values)
    if form.dtype == "bytes":
        return [Whole(item.tolist()) for item in values]
    if form.is_loose:
        return [item.as_subclass(Loose) for item in tensors_of(form, list(values))]
    return tensors_of(form, [values[row, ...] for row in range(len(values))])


def _nested(form: Form, field: Field) -> Any:
    values, lengths, _ = field
    if form.is_loose:
        whole: Any = Whole(_items(form, values))
    else:
        whole = values.tolist() if form.dtype == "bytes" else tensors_of(form, [values])[0]
    for counts in reversed(lengths):
        whole = Ragged(whole, torch.from_numpy(counts))
    return whole


def _stacked(leaf: Leaf, field: Field) -> Any:
    values, (counts,), _ = field
    if leaf.form.dtype == "bytes":
        return _rows(leaf.form, field)
    if (counts != counts[0]).any():
        raise FeatureError(
            f"feature {leaf.key!r}: expected rows of one length to stack, found {counts.min()} to "
            f"{counts.max()} values. Read it as VarLen({leaf.form.dtype!r})."
        )
    return torch.from_numpy(values.reshape(len(counts), counts[0]))


def tensors_of(form: Form, arrays: list[Array]) -> list[torch.Tensor]:
    """Convert arrays to tensors of `form`'s dtype, or of a wider one where torch lacks it.

    Each has a storage of its own, so that saving or sending one leaves the others behind.
    """
    if form.dtype in _WIDENED:
        if any(array.max(initial=0) >= 2**63 for array in arrays):
            warnings.warn(
                f"torch {torch.__version__} has no uint64, so values from 2**63 appear negative. "
                'Their bits are kept: use tensor.numpy().view("uint64"), or upgrade torch.',
                stacklevel=1,
            )
        arrays = [array.astype(_WIDENED[form.dtype]) for array in arrays]
    tensors = list(map(torch.from_numpy, arrays))
    if form.dtype not in STORED_AS:
        return tensors
    if not hasattr(torch, form.dtype):
        raise ArgumentError(f"torch {torch.__version__} has no {form.dtype}. Upgrade torch.")
    return [tensor.view(getattr(torch, form.dtype)) for tensor in tensors]
