"""`column` and `lengths` of a dataset of records: one feature of all of its samples at once."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from tfbridge.arrays import Ints, Mask, run_bounds, run_items
from tfbridge.backends.selection import Backend, resolve_backend
from tfbridge.batches.assembly import to_tensors
from tfbridge.batches.ragged import Ragged
from tfbridge.errors import ArgumentError, FeatureError
from tfbridge.example.encode import flat_values
from tfbridge.features.columns.codec import ONE_DTYPE, ColumnCodec, load_columns
from tfbridge.features.columns.stored import DAMAGED, Kind, ShardColumn
from tfbridge.features.fields import Field, TensorSpec
from tfbridge.features.schema import sample_keys
from tfbridge.plan.sampling import Sampling
from tfbridge.records.sources.catalog import Catalog

_log = logging.getLogger("tfbridge")


class Columns(Protocol):
    """Answers a dataset's `column` and `lengths`, for the samples that a `Sampling` has chosen."""

    def values(self, key: str, sampling: Sampling, default: Any, /) -> Any: ...

    def lengths(self, key: str, sampling: Sampling, in_bytes: bool, /) -> torch.Tensor: ...


class _ScannedColumn(NamedTuple):
    """A key's values in all records of a catalog's shards, of which a split may take a part."""

    kind: Kind  # The stored dtype, and whether the key is a feature list.
    column: ShardColumn
    rows: Ints  # The row in `column` of each of the catalog's records.


class RecordColumns:
    """The `Columns` of a catalog's records."""

    def __init__(self, catalog: Catalog, backend: str | Backend) -> None:
        if not isinstance(backend, Backend):
            backend = Backend(resolve_backend(backend))
        self._catalog = catalog
        self._backend = backend.before_forking()

    def values(self, key: str, sampling: Sampling, default: Any) -> Any:
        has_numeric_default = default is not None and flat_values(default)[0] != "bytes"
        kind, column, rows = self._scan(key, with_values=True, has_default=has_numeric_default)
        field = column.field(kind)
        if default is not None:
            field = _fill_absent(key, kind, field, column.counts == 0, default)
        dtype, is_list = kind
        # All of the shards decide the shape, so that every split and selection of them agrees.
        if is_list:
            field = _stack_even_steps(field)
        else:
            field = _stack_even_rows(field, dtype, column.counts == DAMAGED)
        return column_of(field, rows[samples_of(sampling)])

    def lengths(self, key: str, sampling: Sampling, in_bytes: bool) -> torch.Tensor:
        (dtype, _), column, rows = self._scan(key, with_values=False)
        require_bytes_for(in_bytes, key, dtype)
        counts = column.num_bytes if in_bytes else column.counts
        chosen = counts[rows[samples_of(sampling)]]
        return torch.from_numpy(np.maximum(chosen, 0, dtype=np.int64))  # A damaged record has 0.

    def _scan(self, key: str, with_values: bool, has_default: bool = False) -> _ScannedColumn:
        """Load the key's column from its sidecars, and scan the shards that have none."""
        catalog = self._catalog
        if not isinstance(key, str):
            raise ArgumentError(f"key must be the name of one stored feature, not {key!r}")
        sampled_keys = functools.cache(lambda: sample_keys(catalog))
        # Threads scan, and only the one that takes this from the list logs it.
        warnings = [f"the sampled records lack the feature {key!r}, which is now sought in all"]

        def warn_if_misspelt() -> None:
            if key not in sampled_keys() and warnings:
                _log.warning("tfbridge: %s. They have %s", warnings.pop(), sampled_keys())

        codec = ColumnCodec(catalog, key, with_values, self._backend, warn_if_misspelt, has_default)
        parts = load_columns(catalog, codec)
        kind = self._common_kind(key, parts)
        if kind is None:
            raise ArgumentError(
                f"feature {key!r} is in none of the records; a sample of them has "
                f"{sampled_keys()}. Check its spelling."
            )
        column = ShardColumn.joined(parts)
        rows = self._rows_of_records(parts)
        damaged = np.flatnonzero(column.counts[rows] == DAMAGED)
        if len(damaged):
            message = "tfbridge gave %d damaged record(s) zeros or no values for %r. The first: %s"
            _log.warning(message, len(damaged), key, catalog.describe(int(damaged[0])))
        return _ScannedColumn(kind, column, rows)

    def _common_kind(self, key: str, parts: Sequence[ShardColumn]) -> Kind | None:
        """Return how all shards store the key, or None if none has it. Raise if they differ."""
        shards = self._catalog.shards
        path_by_kind = {part.kind: shard.path for shard, part in zip(shards, parts) if part.kind}
        if len(path_by_kind) > 1:
            found = [
                f"lists of {dtype} in {path}" if is_list else f"{dtype} in {path}"
                for (dtype, is_list), path in path_by_kind.items()
            ]
            raise FeatureError(f"feature {key!r}: found {' and '.join(found)}. {ONE_DTYPE}")
        return next(iter(path_by_kind), None)

    def _rows_of_records(self, parts: Sequence[ShardColumn]) -> Ints:
        first_rows = run_bounds([len(part.counts) for part in parts])
        rows = [
            first_row + np.arange(shard_slice.records.start, shard_slice.records.stop)
            for first_row, shard_slice in zip(first_rows, self._catalog.stretches)
        ]
        return np.concatenate(rows)


def samples_of(sampling: Sampling) -> Ints:
    """Return the stored number of each sample that has been chosen."""
    return sampling.stored(np.arange(sampling.num_samples))


def require_bytes_for(in_bytes: bool, key: str, dtype: str) -> None:
    """Raise if `lengths(in_bytes=True)` is asked of a key that does not hold bytes."""
    if in_bytes and dtype != "bytes":
        raise ArgumentError(f"in_bytes needs a feature of bytes, and {key!r} is {dtype}. Drop it.")


def column_of(field: Field, rows: Ints) -> object:
    """Return some rows of a field as a tensor, a list of bytes or a `Ragged`."""
    chosen_lengths = []
    for lengths in field.lengths:  # Each level turns `rows` into those of the level below.
        counts = lengths[rows]
        chosen_lengths.append(counts)
        rows = run_items(run_bounds(lengths)[rows], counts)
    values = field.values[rows]
    column: Any
    if values.dtype == object:
        column = values.tolist()
    else:
        (column,) = to_tensors(TensorSpec(values.dtype.name), [values])
    for counts in reversed(chosen_lengths):
        column = Ragged(column, torch.from_numpy(counts))
    return column


def _fill_absent(key: str, kind: Kind, field: Field, is_absent: Mask, default: object) -> Field:
    """Return a field with `default` in the absent rows. One value fills the others' width."""
    dtype, is_list = kind
    default_dtype, default_values = flat_values(default)
    if is_list:
        raise ArgumentError(f"feature {key!r} is a feature list, which takes no default. Drop it.")
    if default_dtype != dtype and (default_dtype, dtype) != ("int64", "float32"):
        raise ArgumentError(
            f"feature {key!r} is {dtype}, and default={default!r} is not. Change it."
        )
    (counts,) = field.lengths
    widths = np.unique(counts[counts > 0])
    default_row = np.array(default_values, field.values.dtype)
    if len(widths) == 1:
        if len(default_row) not in (1, widths[0]):
            raise ArgumentError(
                f"feature {key!r} needs a default of 1 or {widths[0]} values, not "
                f"{len(default_row)}"
            )
        default_row = np.broadcast_to(default_row, widths[0])
    counts = np.where(is_absent, len(default_row), counts)
    is_default = is_absent.repeat(counts)
    values = np.empty(len(is_default), default_row.dtype)
    values[is_default] = np.tile(default_row, np.count_nonzero(is_absent))
    values[~is_default] = field.values
    return Field(values, (counts,))


def _stack_even_rows(field: Field, dtype: str, is_damaged: Mask) -> Field:
    """Make an axis of a feature's values if all intact records have as many. One gives scalars."""
    counts = field.lengths[0][~is_damaged]
    width = int(counts[0])
    if not width or (counts != width).any() or (width > 1 and dtype == "bytes"):
        return field
    filler = b"" if dtype == "bytes" else 0
    values = np.full((len(is_damaged), width), filler, field.values.dtype)
    values[~is_damaged] = field.values.reshape(-1, width)
    return Field(values[:, 0] if width == 1 else values)


def _stack_even_steps(field: Field) -> Field:
    """Make an axis of a feature list's values if all steps have as many. One gives scalars."""
    values, (step_counts, step_lengths), _ = field
    width = int(step_lengths[0])
    if not width or (step_lengths != width).any() or (width > 1 and values.dtype == object):
        return field
    return Field(values if width == 1 else values.reshape(-1, width), (step_counts,))
