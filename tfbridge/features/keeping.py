"""The `keep=` argument: features that a recipe passes along unchanged, beside what it decodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Union

import numpy as np

from tfbridge.arrays import run_sums, split_runs
from tfbridge.errors import ArgumentError
from tfbridge.example.specs import FixedLen
from tfbridge.features.feature_trees import StoredDtype, build_tree
from tfbridge.features.fields import Field, Leaf
from tfbridge.features.leaves import Dense

Keep = Union[Sequence[str], Mapping[str, Any]]  # Keys of single values, or a spec by key.


class _Single(Dense):
    """The leaf of a key that was listed without a spec, and so must hold one value."""

    if_absent = "Check its spelling, or give keep= a dict in which its FixedLen has a default"
    if_misshapen = "Give keep= a dict, with a FixedLen of that length or a VarLen for this key"


def normalize_keep(keep: object) -> Keep | None:
    """Check a `keep=` argument, and return it as a list of keys, a dict of specs, or None."""
    if keep is None:
        return None
    if isinstance(keep, str):
        return [keep]
    if isinstance(keep, (list, tuple)) and all(isinstance(key, str) for key in keep):
        return list(keep)
    if not isinstance(keep, Mapping):
        raise ArgumentError(f"keep must be a list of keys or a dict of specs, not {keep!r}")
    kept_leaves(keep, lambda *_: "bytes")  # Only to check the specs, for which any dtype will do.
    return dict(keep)


def kept_leaves(keep: Keep, stored_dtype: StoredDtype) -> dict[str, Leaf]:
    """Return the leaf of each key of a checked `keep`."""
    if not isinstance(keep, Mapping):
        return {key: _Single(key, FixedLen((), stored_dtype(key, False))) for key in keep}
    if not keep:
        return {}
    return dict(build_tree(keep, stored_dtype, argument="keep"))


def split_into_rows(field: Field) -> list[Field]:
    """Cut the field of a batch into one field for each row."""
    outermost = field.lengths[0] if field.lengths else field.values
    counts = np.ones(len(outermost), np.int64)  # How many entries each row has at this level.
    split_levels = []
    for lengths in field.lengths:
        split_levels.append(split_runs(lengths, counts))
        counts = run_sums(lengths, counts)
    rows = zip(split_runs(field.values, counts), *split_levels)
    return [Field(values, tuple(levels)) for values, *levels in rows]


def join_rows(rows: Sequence[Field]) -> Field:
    """Join the fields of rows into that of a batch, in memory of its own."""
    values = np.concatenate([row.values for row in rows])
    levels = zip(*(row.lengths for row in rows))
    return Field(values, tuple(np.concatenate(level) for level in levels))
