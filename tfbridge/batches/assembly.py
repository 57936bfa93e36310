"""Turning the fields of some records into what users see: one batch, or single examples.

A tree says how an example is nested. It is a leaf, or a dict, tuple or `Episode` of trees. Each
leaf has a field, which holds its values for all the records, and the lengths of any lists.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tfbridge.arrays import STORED_AS, Array, run_sums, split_runs
from tfbridge.batches.markers import ListRow, Row, VariableSizeTensor
from tfbridge.batches.nesting import AtomicList
from tfbridge.batches.ragged import Ragged
from tfbridge.batches.ragged_parts import Block
from tfbridge.errors import ArgumentError, FeatureError
from tfbridge.features import groups
from tfbridge.features.fields import Episode, Field, Leaf, TensorSpec, Tree, leaves_of

Fields = Mapping[Leaf, Field]

_NONE_READY: Mapping[int, Any] = {}
# Before 2.3, torch has no unsigned type but uint8. These hold the values of those that it lacks.
WIDER_DTYPES = {
    name: wider
    for name, wider in (("uint16", "int32"), ("uint32", "int64"), ("uint64", "int64"))
    if not hasattr(torch, name)
}


def batch_groups(fields: groups.Fields) -> dict[int, Any]:
    """Return the batch of each leaf of a group, by its `id`, in as few steps as can be."""
    batches: dict[int, Any] = {}
    for group, field in fields.groups:
        if group.form.batching != "ragged":
            continue
        parts: Iterable[object]
        if field.lengths:
            values = torch.from_numpy(field.values)
            block = Block(values, torch.from_numpy(field.lengths[0]), group.item_bounds(field))
            parts = block.parts()
        else:
            arrays = field.values.reshape(len(group.leaves), -1, *field.values.shape[1:])
            parts = map(torch.from_numpy, arrays)
        batches.update(zip(map(id, group.leaves), parts))
    return batches


def make_batch(
    tree: Tree, fields: Fields, size: int, ready: Mapping[int, Any] = _NONE_READY
) -> Any:
    """Return `size` records as one batch, nested as `tree` is. `ready` is from `batch_groups`."""
    if isinstance(tree, dict):
        batch = dict(zip(tree, map(ready.get, map(id, tree.values()))))
        for name in [name for name, value in batch.items() if value is None]:
            batch[name] = make_batch(tree[name], fields, size, ready)
        return batch
    if isinstance(tree, tuple):
        return tuple(make_batch(branch, fields, size, ready) for branch in tree)
    if isinstance(tree, Episode):
        return AtomicList(make_examples(tree, fields, size))
    spec = tree.form
    if spec.batching == "stacked":
        return _stack_rows(tree, fields[tree])
    rows = _as_ragged(spec, fields[tree])
    return rows.padded(value=spec.padding) if spec.batching == "padded" else rows


def make_examples(tree: Tree, fields: Fields, size: int, level: int = 0) -> list[Any]:
    """Return the `size` entries at one level of lists, each nested as `tree` is.

    Level 0 holds the records, and level 1 the steps of their episodes.
    """
    if isinstance(tree, dict):
        rows = make_examples(tuple(tree.values()), fields, size, level)
        return [dict(zip(tree, row)) for row in rows]
    if isinstance(tree, tuple):
        columns = [make_examples(branch, fields, size, level) for branch in tree]
        return list(zip(*columns)) if columns else [()] * size
    if isinstance(tree, Episode):
        step_counts = fields[next(leaves_of(tree))].lengths[level]
        steps = make_examples(tree.step, fields, int(step_counts.sum()), level + 1)
        return list(map(AtomicList, split_runs(steps, step_counts)))
    values, lengths, _ = fields[tree]
    return _as_rows(tree.form, Field(values, lengths[level:]))


def to_tensors(spec: TensorSpec, arrays: list[Array]) -> list[torch.Tensor]:
    """Convert arrays to tensors of the spec's dtype, or of a wider one where torch lacks it.

    Each tensor has a storage of its own, so that saving or sending one leaves the others behind.
    """
    if spec.dtype in WIDER_DTYPES:
        if any(array.max(initial=0) >= 2**63 for array in arrays):
            warnings.warn(
                f"torch {torch.__version__} has no uint64, so values from 2**63 appear negative. "
                'Their bits are kept: use tensor.numpy().view("uint64"), or upgrade torch.',
                stacklevel=1,
            )
        arrays = [array.astype(WIDER_DTYPES[spec.dtype]) for array in arrays]
    tensors = list(map(torch.from_numpy, arrays))
    if spec.dtype not in STORED_AS:
        return tensors
    # NumPy lacks this dtype, so the arrays hold its bits.
    if not hasattr(torch, spec.dtype):
        raise ArgumentError(f"torch {torch.__version__} has no {spec.dtype}. Upgrade torch.")
    return [tensor.view(getattr(torch, spec.dtype)) for tensor in tensors]


def _as_rows(spec: TensorSpec, field: Field) -> list[Any]:
    """Return what each of a field's outermost entries is in an example."""
    values, lengths, _ = field
    if not lengths:
        return _as_items(spec, values)
    if len(lengths) > 1:
        return [_as_ragged(spec, row) for row in _split_outermost(field)]
    holds_objects = values.dtype == object
    rows: list[Any]
    if spec.batching == "stacked":  # Such rows are not marked, so collation stacks them.
        rows = split_runs(values, lengths[0])
        if holds_objects:
            return [row[0] if len(row) == 1 else AtomicList(row) for row in rows]
        return to_tensors(spec, rows)
    if holds_objects:
        rows = list(map(ListRow, split_runs(_as_items(spec, values), lengths[0])))
    else:
        rows = [row.as_subclass(Row) for row in to_tensors(spec, split_runs(values, lengths[0]))]
    if spec.batching == "padded":
        for row in rows:
            row.padding = spec.padding
    return rows


def _split_outermost(field: Field) -> list[Field]:
    """Cut a field of nested lists into one field for each of its outermost lists."""
    counts = field.lengths[0]
    inner_levels = []
    for lengths in field.lengths[1:]:
        inner_levels.append(split_runs(lengths, counts))
        counts = run_sums(lengths, counts)
    rows = zip(split_runs(field.values, counts), *inner_levels)
    return [Field(values, tuple(lengths)) for values, *lengths in rows]


def _as_items(spec: TensorSpec, values: Array) -> list[Any]:
    """Return each of the innermost values: a tensor, bytes, or a list of bytes."""
    if spec.dtype == "bytes" and not spec.shape:
        return list(values)
    if spec.dtype == "bytes":
        return [AtomicList(item.tolist()) for item in values]
    if spec.has_variable_size:
        return [item.as_subclass(VariableSizeTensor) for item in to_tensors(spec, list(values))]
    return to_tensors(spec, [values[row, ...] for row in range(len(values))])


def _as_ragged(spec: TensorSpec, field: Field) -> Any:
    """Return all values as one tensor or list, inside a `Ragged` for each level of lists."""
    values, lengths, _ = field
    result: Any
    if spec.has_variable_size:
        result = AtomicList(_as_items(spec, values))
    elif spec.dtype == "bytes":
        result = values.tolist()
    else:
        (result,) = to_tensors(spec, [values])
    for counts in reversed(lengths):
        result = Ragged(result, torch.from_numpy(counts))
    return result


def _stack_rows(leaf: Leaf, field: Field) -> Any:
    if leaf.form.dtype == "bytes":
        return _as_rows(leaf.form, field)
    (counts,) = field.lengths
    if (counts != counts[0]).any():
        raise FeatureError(
            f"feature {leaf.key!r}: expected rows of one length to stack, found {counts.min()} to "
            f"{counts.max()} values. Read it as VarLen({leaf.form.dtype!r})."
        )
    return torch.from_numpy(field.values.reshape(len(counts), counts[0]))
