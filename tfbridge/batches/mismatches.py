"""Explaining why the results of a plain transform cannot be collated, and what to do about it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tfbridge.batches.markers import Row, VariableSizeTensor
from tfbridge.errors import FeatureError, RowError

NONE_RETURNED = (
    "expected an example from the transform, found None. A transform cannot drop samples, as every "
    "rank must know its steps ahead. Choose them first, as in "
    'dataset.select(dataset.column("label") != 0), and check that the transform always returns.'
)


def find_mismatch(examples: Sequence[object]) -> RowError | None:
    """Return the error about the first example that cannot share a batch, if we can tell which."""
    for row, example in enumerate(examples):
        if example is None:
            return RowError(row, FeatureError(NONE_RETURNED))
    return _find_other_shape(examples, "result")


def _find_other_shape(values: Sequence[Any], name: str) -> RowError | None:
    """Search one part of all examples, which messages call `name`, and the parts inside it."""
    keys = _shared_keys(values)
    if keys is None:
        return _compare_shapes(values, name)
    for key in keys:
        if error := _find_other_shape([value[key] for value in values], f"{name}[{key!r}]"):
            return error
    return None


def _shared_keys(values: Sequence[object]) -> Iterable[object] | None:
    """Return the keys or indexes that all values have, or None if the first is no container."""
    first = values[0]
    if isinstance(first, Mapping):
        mappings = [value if isinstance(value, Mapping) else {} for value in values]
        return [key for key in first if all(key in mapping for mapping in mappings)]
    if isinstance(first, (list, tuple)) and not _is_list_of_numbers(first):
        return range(min(len(value) if isinstance(value, (list, tuple)) else 0 for value in values))
    return None


def _compare_shapes(values: Sequence[object], name: str) -> RowError | None:
    if all(isinstance(value, (Row, VariableSizeTensor)) for value in values):
        return None  # These may differ.
    shapes = list(map(_shape, values))
    expected = shapes[0]
    row = next((row for row, shape in enumerate(shapes) if shape != expected), None)
    if row is None:
        return None
    if all(shape and shape[1:] == expected[1:] for shape in shapes):
        advice = "Return Ragged.row(values) for a batch that is a Ragged, or pad them to one length"
    else:
        advice = "Resize or pad them to one shape, or give collate_fn"
    problem = f"expected the shape {expected}, as its batch's first has, found {shapes[row]}"
    return RowError(row, FeatureError(f"the transform's {name}: {problem}. {advice}."))


def _is_list_of_numbers(items: Sequence[object]) -> bool:
    return isinstance(items, list) and all(isinstance(item, (int, float)) for item in items)


def _shape(value: object) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list) else tuple(getattr(value, "shape", ()))
