"""`column` and `lengths` of a dataset of records."""

from __future__ import annotations

import functools
import logging
from typing import Any, Protocol

import numpy as np
import torch

from tfbridge.arrays import Ints, Mask, run_bounds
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
    """What answers a dataset's `column` and `lengths`, for the samples of a view."""

    def values(self, key: str, view: Sampling, default: Any) -> Any: ...

    def lengths(self, key: str, view: Sampling, in_bytes: bool) -> torch.Tensor: ...


class RecordColumns:
    """The `Columns` of a catalog's records."""

    def __init__(self, catalog: Catalog, backend: str | Backend) -> None:
        own = backend if isinstance(backend, Backend) else Backend(resolve_backend(backend))
        self._catalog, self._backend = catalog, own.before_forking()

    def values(self, key: str, view: Sampling, default: Any) -> Any:
        is_number = default is not None and flat_values(default)[0] != "bytes"
        kind, column, rows = self._scanned(key, True, is_number)
        field, is_damaged = column.field(kind), column.counts == DAMAGED
        if default is not None:
            field = _with_default(key, kind, field, column.counts == 0, default)
        # Decided by all of the shards, so that every split and selection of them agrees.
        intact = field.lengths[0][~is_damaged]
        width = int(intact[0]) if not kind[1] and (intact == intact[0]).all() else 0
        if width == 1 or (width and kind[0] != "bytes"):
            values = np.full(
                (len(is_damaged), width), b"" if kind[0] == "bytes" else 0, field.values.dtype
            )
            values[~is_damaged] = field.values.reshape(-1, width)
            return column_of(Field(values[:, 0] if width == 1 else values), rows[samples_of(view)])
        return column_of(_without_even_steps(field) if kind[1] else field, rows[samples_of(view)])

    def lengths(self, key: str, view: Sampling, in_bytes: bool) -> torch.Tensor:
        (dtype, _), column, rows = self._scanned(key, False)
        require_bytes_for(in_bytes, key, dtype)
        counts = (column.num_bytes if in_bytes else column.counts)[rows[samples_of(view)]]
        return torch.from_numpy(np.maximum(counts, 0, dtype=np.int64))

    def _scanned(
        self, key: str, with_values: bool, has_default: bool = False
    ) -> tuple[Kind, ShardColumn, Ints]:
        """The key's kind, its column in the whole shards, and the row there of each record."""
        catalog = self._catalog
        if not isinstance(key, str):
            raise ArgumentError(f"key must be the name of one stored feature, not {key!r}")
        sampled = functools.cache(lambda: sample_keys(catalog))
        hints = [f"the sampled records lack the feature {key!r}, which is now sought in all"]

        def before_scan() -> None:  # A misspelt key should not go unnoticed for a whole scan.
            if key not in sampled() and hints:
                _log.warning("tfbridge: %s. They have %s", hints.pop(), sampled())

        codec = ColumnCodec(catalog, key, with_values, self._backend, before_scan, has_default)
        parts = load_columns(catalog, codec)
        kinds = {own.kind: shard.path for shard, own in zip(catalog.shards, parts) if own.kind}
        if not kinds:
            raise ArgumentError(
                f"feature {key!r} is in none of the records; a sample of them has {sampled()}. "
                "Check its spelling."
            )
        if len(kinds) > 1:
            found = (f"{'lists of ' * own[1]}{own[0]} in {path}" for own, path in kinds.items())
            raise FeatureError(f"feature {key!r}: found {' and '.join(found)}. {ONE_DTYPE}")
        firsts = run_bounds([len(own.counts) for own in parts])
        ranges = zip(firsts, (stretch.records for stretch in catalog.stretches))
        rows = np.concatenate([first + np.arange(own.start, own.stop) for first, own in ranges])
        column = ShardColumn.joined(parts)
        if len(damaged := np.flatnonzero(column.counts[rows] == DAMAGED)):
            message = "tfbridge gave %d damaged record(s) zeros or no values for %r. The first: %s"
            _log.warning(message, len(damaged), key, catalog.describe(int(damaged[0])))
        return next(iter(kinds)), column, rows


def samples_of(view: Sampling) -> Ints:
    """The stored number of each of a view's samples."""
    return view.stored(np.arange(view.num_samples))


def require_bytes_for(in_bytes: bool, key: str, dtype: str) -> None:
    if in_bytes and dtype != "bytes":
        raise ArgumentError(f"in_bytes needs a feature of bytes, and {key!r} is {dtype}. Drop it.")


def column_of(field: Field, rows: Ints) -> Any:
    """Some rows of a field as a tensor, a list of bytes or a `Ragged`."""
    levels = []
    for lengths in field.lengths:
        levels.append(own := lengths[rows])
        cuts = run_bounds(own)
        rows = (run_bounds(lengths)[rows] - cuts[:-1]).repeat(own) + np.arange(cuts[-1])
    values = field.values[rows]
    whole = (
        values.tolist()
        if values.dtype == object
        else to_tensors(TensorSpec(values.dtype.name), [values])[0]
    )
    for own in reversed(levels):
        whole = Ragged(whole, torch.from_numpy(own))
    return whole


def _with_default(key: str, kind: Kind, field: Field, is_absent: Mask, default: Any) -> Field:
    """Return a field with `default` in the absent rows. One value fills the others' width."""
    dtype, is_list = kind
    default_dtype, given = flat_values(default)
    if is_list:
        raise ArgumentError(f"feature {key!r} is a feature list, which takes no default. Drop it.")
    if default_dtype != dtype and (default_dtype, dtype) != ("int64", "float32"):
        raise ArgumentError(
            f"feature {key!r} is {dtype}, and default={default!r} is not. Change it."
        )
    (counts,) = field.lengths
    widths = np.unique(counts[counts > 0])
    row = np.array(given, field.values.dtype)
    if len(widths) == 1 and len(row) not in (1, widths[0]):
        raise ArgumentError(
            f"feature {key!r} needs a default of 1 or {widths[0]} values, not {len(row)}"
        )
    if len(widths) == 1:
        row = np.broadcast_to(row, widths[0])
    counts = np.where(is_absent, len(row), counts)
    is_filled = is_absent.repeat(counts)
    values = np.empty(len(is_filled), row.dtype)
    values[is_filled] = np.tile(row, np.count_nonzero(is_absent))
    values[~is_filled] = field.values
    return Field(values, (counts,))


def _without_even_steps(field: Field) -> Field:
    """A feature list's field, with steps that are all of one length as an axis or as scalars."""
    values, (counts, step_lengths), _ = field
    width = int(step_lengths[0])
    if not width or (step_lengths != width).any() or (width > 1 and values.dtype == object):
        return field
    return Field(values if width == 1 else values.reshape(-1, width), (counts,))
