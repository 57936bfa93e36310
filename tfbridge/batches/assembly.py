"""From a tree and its fields to what users see: one batch, or single examples."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from tfbridge.arrays import STORED_AS, Array, run_sums, split_runs
from tfbridge.batches.markers import ListRow, Row, VariableSizeTensor
from tfbridge.batches.nesting import AtomicList
from tfbridge.batches.ragged import Ragged
from tfbridge.errors import ArgumentError, FeatureError
from tfbridge.features.fields import Episode, Field, Leaf, TensorSpec, leaves_of

Fields = Mapping[Leaf, Field]

# Before 2.3, torch has no unsigned type but uint8.
_WIDENED = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}
_WIDENED = {name: wider for name, wider in _WIDENED.items() if not hasattr(torch, name)}


def make_batch(tree: Any, fields: Fields, size: int) -> Any:
    """Return `size` records as one batch, nested as `tree` is."""
    if isinstance(tree, dict):
        return {name: make_batch(branch, fields, size) for name, branch in tree.items()}
    if isinstance(tree, tuple):
        return tuple(make_batch(branch, fields, size) for branch in tree)
    if isinstance(tree, Episode):
        return AtomicList(make_examples(tree, fields, size))
    form, field = tree.form, fields[tree]
    if form.batching == "stacked":
        return _stacked(tree, field)
    whole = _nested(form, field)
    return whole.padded(value=form.padding) if form.batching == "padded" else whole


def make_examples(tree: Any, fields: Fields, size: int, level: int = 0) -> list[Any]:
    """Return the `size` entries at a level of lists, each nested as `tree` is.

    Level 0 holds the records.
    """
    if isinstance(tree, (dict, tuple)):
        branches = tree.values() if isinstance(tree, dict) else tree
        columns = [make_examples(branch, fields, size, level) for branch in branches]
        rows = list(zip(*columns)) if columns else [()] * size
        return [dict(zip(tree, row)) for row in rows] if isinstance(tree, dict) else rows
    if isinstance(tree, Episode):
        counts = fields[next(leaves_of(tree))].lengths[level]
        steps = make_examples(tree.step, fields, int(counts.sum()), level + 1)
        return list(map(AtomicList, split_runs(steps, counts)))
    values, lengths, _ = fields[tree]
    return _rows(tree.form, Field(values, lengths[level:]))


def _rows(form: TensorSpec, field: Field) -> list[Any]:
    values, lengths, _ = field
    if not lengths:
        return _items(form, values)
    if len(lengths) > 1:
        return [_nested(form, row) for row in _split(field)]
    if values.dtype != object:
        rows: list[Any] = to_tensors(form, split_runs(values, lengths[0]))
        if form.batching == "stacked":
            return rows
        rows = [row.as_subclass(Row) for row in rows]
    elif form.batching == "stacked":
        return [
            row[0] if len(row) == 1 else AtomicList(row) for row in split_runs(values, lengths[0])
        ]
    else:
        rows = list(map(ListRow, split_runs(_items(form, values), lengths[0])))
    for row in rows if form.batching == "padded" else ():
        row.padding = form.padding
    return rows


def _split(field: Field) -> list[Field]:
    """Cut a field of nested lists into one field for each of its outermost lists."""
    counts, levels = field.lengths[0], []
    for lengths in field.lengths[1:]:
        levels.append(split_runs(lengths, counts))
        counts = run_sums(lengths, counts)
    return [Field(row, tuple(own)) for row, *own in zip(split_runs(field.values, counts), *levels)]


def _items(form: TensorSpec, values: Array) -> list[Any]:
    if form.dtype == "bytes" and not form.shape:
        return list(values)
    if form.dtype == "bytes":
        return [AtomicList(item.tolist()) for item in values]
    if form.has_variable_size:
        return [item.as_subclass(VariableSizeTensor) for item in to_tensors(form, list(values))]
    return to_tensors(form, [values[row, ...] for row in range(len(values))])


def _nested(form: TensorSpec, field: Field) -> Any:
    values, lengths, _ = field
    if form.has_variable_size:
        whole: Any = AtomicList(_items(form, values))
    else:
        whole = values.tolist() if form.dtype == "bytes" else to_tensors(form, [values])[0]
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


def to_tensors(form: TensorSpec, arrays: list[Array]) -> list[torch.Tensor]:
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
