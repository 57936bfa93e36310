"""TensorFlow's rules for FixedLen, applied to a parsed column, whichever backend parsed it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfbridge.backends.interface import Column
from tfbridge.errors import FeatureError, RowError
from tfbridge.example.specs import FixedLen


def require_fit(key: str, spec: FixedLen, column: Column) -> None:
    if column.common_length == spec.size:
        return
    misfits = column.lengths != spec.size
    if spec.default is not None:
        misfits &= column.present  # An empty list is present, so no default replaces it.
    if not misfits.any():
        return
    row = int(misfits.argmax())
    if column.present[row]:
        found = f"{column.lengths[row]}. Correct the shape, or use VarLen if the length varies"
    else:
        found = "none: the key is absent or unset. Check its spelling, or give FixedLen a default"
    expected = f"{spec.size} {spec.dtype} value(s) for shape {spec.shape}"
    raise RowError(row, FeatureError(f"feature {key!r}: expected {expected}, found {found}."))


def dense(spec: FixedLen, values: NDArray[Any], present: NDArray[np.bool_]) -> NDArray[Any]:
    """Shape values that fit as [rows, *shape], with the default in the rows that have none."""
    if len(values) < len(present) * spec.size:
        filled = np.empty((len(present), spec.size), values.dtype)
        filled[present] = values.reshape(-1, spec.size)
        filled[~present] = np.array(spec.default, values.dtype)
        values = filled
    return values.reshape(len(present), *spec.shape)
