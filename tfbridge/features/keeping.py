"""`keep=`: the features that a recipe passes along as they are."""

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
    if_absent = "Check its spelling, or give keep= a dict in which its FixedLen has a default"
    if_misshapen = "Give keep= a dict, with a FixedLen of that length or a VarLen for this key"


def checked_keep(keep: Any) -> Keep | None:
    """Return a `keep=` argument as a list of keys, a dict of specs, or None."""
    keep = [keep] if isinstance(keep, str) else keep
    if keep is None:
        return None
    if isinstance(keep, (list, tuple)) and all(isinstance(key, str) for key in keep):
        return list(keep)
    if not isinstance(keep, Mapping):
        raise ArgumentError(f"keep must be a list of keys or a dict of specs, not {keep!r}")
    kept_leaves(keep, lambda *_: "bytes")  # This checks the specs.
    return dict(keep)


def kept_leaves(keep: Any, stored_dtype: StoredDtype) -> dict[str, Leaf]:
    """Return the leaf of each key of a checked `keep`."""
    if isinstance(keep, Mapping):
        return dict(build_tree(keep, stored_dtype, argument="keep")) if keep else {}
    return {key: _Single(key, FixedLen((), stored_dtype(key, False))) for key in keep}


def split_into_rows(field: Field) -> list[Field]:
    """Cut a field into one for each row."""
    counts, levels = np.ones(len(field.lengths[0] if field.lengths else field.values), "i8"), []
    for lengths in field.lengths:
        levels.append(split_runs(lengths, counts))
        counts = run_sums(lengths, counts)
    return [Field(row, tuple(own)) for row, *own in zip(split_runs(field.values, counts), *levels)]


def join_rows(rows: Sequence[Field]) -> Field:
    """The inverse of `split_into_rows`, in memory of its own."""
    levels = zip(*(row.lengths for row in rows))
    return Field(np.concatenate([row.values for row in rows]), tuple(map(np.concatenate, levels)))
