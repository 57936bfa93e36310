"""Scanning shards for one key, and keeping the result as their indexes are kept."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable

import numpy as np

from tfbridge.arrays import Ints, run_sums
from tfbridge.backends.protocols import Column, Join, Parser
from tfbridge.backends.python.reference import refuse_long_lists, refuse_other_messages
from tfbridge.backends.selection import Backend
from tfbridge.errors import (
    CorruptRecordError,
    FeatureError,
    RowError,
    WrongDtype,
    remap_error_rows,
)
from tfbridge.example.specs import FixedLen, Spec, VarLen
from tfbridge.features.columns import stored
from tfbridge.features.columns.stored import DAMAGED, KINDS, Kind, ShardColumn
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.format.shard import Shard
from tfbridge.records.sources.catalog import Catalog, ShardSlices
from tfbridge.records.sources.fetch import Fetcher
from tfbridge.sidecars.store import SidecarStore

ONE_DTYPE = (
    "A column has one dtype: write the records again with that, or name another key. If empty "
    "bytes stand for nulls among numbers, call column(key, default=NUMBER)."
)
_BYTES_AT_ONCE = 2 << 20


class ColumnCodec:
    """The sidecar `Codec` of the column of `key` in a catalog's shards.

    Args:
        with_values: keep the values, and not just their lengths.
        before_scan: called whenever a shard has to be read.
        has_default: empty bytes among numbers count as absent.
    """

    def __init__(
        self,
        catalog: Catalog,
        key: str,
        with_values: bool,
        backend: Backend,
        before_scan: Callable[[], None],
        has_default: bool = False,
    ) -> None:
        self._catalog = catalog
        self._key = key
        self._has_default = has_default
        self._before_scan = before_scan
        self._stretches = dict(zip(catalog.shards, catalog.stretches))
        kind = "column" if with_values else "lengths"
        if has_default:
            kind = "nullable"
        self._mark = hashlib.sha256(f"{kind} {key}".encode()).digest()[:16]
        self.tag = f".{kind}-{self._mark[:8].hex()}"
        self._parser = backend.parser()
        self._bulk = backend.bulk_reads()
        self._join = backend.joiner() if with_values else None

    def scan(self, shard: Shard, is_damaged: bool) -> ShardColumn:
        self._before_scan()
        # All of the shard, though a split may take a part: the next split may take another.
        stretch, own = self._stretches[shard], self._catalog
        whole = ShardSlices([stretch._replace(records=range(stretch.num_records))])
        catalog = Catalog(whole, None, None, own.disk_cache, own.salvages, index=own.index)
        if catalog.shards[0].fingerprint != shard.fingerprint:
            raise FeatureError(f"{shard.path} has changed. Create the dataset again.")
        records = np.arange(catalog.num_records)
        cuts = np.flatnonzero(np.diff(catalog.spans(records)[1] // _BYTES_AT_ONCE)) + 1
        parts: list[ShardColumn] = []
        with contextlib.closing(Fetcher(catalog, True, self._bulk)) as fetcher:
            scan = _Scan(
                fetcher, self._parser, self._key, self._join, is_damaged, self._has_default
            )
            try:
                for group in np.split(records, cuts) if len(records) else ():
                    parts += scan.parts(group)
            except RowError as failure:
                raise failure.at(catalog.describe(failure.row)) from None
        return ShardColumn.joined(parts)

    def serialize(self, shard: Shard, sidecar: ShardColumn) -> bytes:
        return stored.serialize(shard.fingerprint, self._mark, sidecar)

    def deserialize(self, shard: Shard, data: bytes) -> ShardColumn | None:
        return stored.deserialize(shard.fingerprint, self._mark, data)

    def summarize(self, shard: Shard, sidecar: ShardColumn) -> ShardColumn:
        return sidecar  # A column is always wanted whole.

    def header_reader(self, shard: Shard) -> None:
        return None


def load_columns(catalog: Catalog, codec: ColumnCodec) -> list[ShardColumn]:
    """Return the column of each whole shard. Those that are not stored are scanned and stored."""
    store = SidecarStore(codec, catalog.index.directories, catalog.salvages)
    columns = store.summaries(catalog.shards)
    return [columns[shard] for shard in catalog.shards]


class _Scan:
    """The reading of one shard, which learns the key's kind from the first record that has it.

    Without `join`, it keeps no values.
    """

    def __init__(
        self,
        fetcher: Fetcher,
        parser: Parser,
        key: str,
        join: Join | None,
        is_lenient: bool,
        has_default: bool,
    ) -> None:
        self._has_default = has_default
        self._fetcher, self._parser, self._key = fetcher, parser, key
        self._join, self._is_lenient = join, is_lenient
        self._kind: Kind | None = None

    def parts(self, records: Ints) -> list[ShardColumn]:
        """The column of these records, in parts. Its `RowError` has a record's number."""
        try:
            with remap_error_rows(records):
                self._parser.check(payloads := self._fetcher.fetch(records))
                refuse_long_lists(payloads)
                return [self._part(payloads)]
        except RowError as failure:
            if not (self._is_lenient and isinstance(failure.error, CorruptRecordError)):
                raise
        if len(records) == 1:
            return [ShardColumn(None, np.array([DAMAGED]), np.zeros(1, int))]
        return [part for half in np.array_split(records, 2) for part in self.parts(half)]

    def _part(self, payloads: Payloads) -> ShardColumn:
        for is_list in (self._kind[1],) if self._kind else (False, True):
            if found := self._of_any_dtype(payloads, is_list):
                self._kind = found.kind
                return found
        return ShardColumn(None, *np.zeros((2, len(payloads.starts)), int))

    def _of_any_dtype(self, payloads: Payloads, is_list: bool) -> ShardColumn | None:
        misfits: list[RowError] = []
        for kind in [self._kind] if self._kind else (own for own in KINDS if own[1] == is_list):
            try:
                return self._of_kind(payloads, kind)
            except RowError as failure:
                if not isinstance(failure.error, WrongDtype):
                    raise
                misfits.append(failure)
        # The dtype that got furthest is that of the first record with the key.
        furthest = max(misfits, key=lambda own: own.row)
        assert isinstance(furthest.error, WrongDtype)
        raise RowError(furthest.row, FeatureError(f"{furthest.error.mismatch} {ONE_DTYPE}"))

    def _of_kind(self, payloads: Payloads, kind: Kind) -> ShardColumn | None:
        """The column, or None if no record has the key in that section."""
        (dtype, is_list), key = kind, self._key
        column: Column
        if is_list:
            column, counts, _ = self._parser.parse_lists(payloads, {key: dtype})[key]
        else:
            is_nullable = self._has_default and dtype != "bytes"
            spec: Spec = FixedLen((), dtype, 0) if is_nullable else VarLen(dtype)
            column = self._parser.parse(payloads, {key: spec}, False)[key]
            refuse_other_messages(payloads, {key: column}, {})
            counts = column.lengths
        if not (column.present.any() or self._kind):
            return None
        found = ShardColumn(kind, counts.copy(), np.zeros(len(counts), int))
        if dtype == "bytes":
            sizes = column.values[:, 1] - column.values[:, 0]
            of_steps = run_sums(sizes, column.lengths)
            found = found._replace(num_bytes=run_sums(of_steps, counts) if is_list else of_steps)
        if self._join is None:
            return found
        found = found._replace(step_lengths=column.lengths) if is_list else found
        if dtype != "bytes":
            little = column.values.astype(column.values.dtype.newbyteorder("<"))
            return found._replace(data=little.view(np.uint8))
        data = self._join(payloads.buffer, column.values, column.lengths)[0]
        return found._replace(sizes=sizes, data=data)
