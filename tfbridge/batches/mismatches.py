"""Saying why a plain transform's results make no batch, and what to do about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tfbridge.batches.markers import Row, VariableSizeTensor
from tfbridge.errors import FeatureError, RowError

NONE_RETURNED = (
    "expected an example from the transform, found None. A transform cannot drop samples, as every "
    "rank must know its steps ahead. Choose them first, as in "
    'dataset.select(dataset.column("label") != 0), and check that the transform always returns.'
)


def find_mismatch(examples: Sequence[Any]) -> RowError | None:
    """The error about the first example that cannot share a batch, if we can tell which."""
    if (row := next((n for n, own in enumerate(examples) if own is None), None)) is not None:
        return RowError(row, FeatureError(NONE_RETURNED))
    return _unequal(examples, "result")


def _unequal(values: Sequence[Any], name: str) -> RowError | None:
    first = values[0]
    if isinstance(first, (list, tuple)) and not _is_numbers(first):
        keys: Any = range(min(len(own) if isinstance(own, (list, tuple)) else 0 for own in values))
    elif isinstance(first, Mapping):
        keys = [k for k in first if all(isinstance(own, Mapping) and k in own for own in values)]
    elif all(isinstance(own, (Row, VariableSizeTensor)) for own in values):
        return None
    else:
        return _of_other_shape(list(map(_shape, values)), name)
    inner = (_unequal([own[key] for own in values], f"{name}[{key!r}]") for key in keys)
    return next(filter(None, inner), None)


def _of_other_shape(shapes: list[tuple[int, ...]], name: str) -> RowError | None:
    if (row := next((n for n, own in enumerate(shapes) if own != shapes[0]), None)) is None:
        return None
    advice = "Resize or pad them to one shape, or give collate_fn"
    if all(own and own[1:] == shapes[0][1:] for own in shapes):
        advice = "Return Ragged.row(values) for a batch that is a Ragged, or pad them to one length"
    problem = f"expected the shape {shapes[0]}, as its batch's first has, found {shapes[row]}"
    return RowError(row, FeatureError(f"the transform's {name}: {problem}. {advice}."))


def _is_numbers(items: Sequence[Any]) -> bool:
    return isinstance(items, list) and all(isinstance(own, (int, float)) for own in items)


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list) else tuple(getattr(value, "shape", ()))
