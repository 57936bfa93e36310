"""Reading every record of a shard, to derive a sidecar from their features."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.backends.python.reference import refuse_long_lists
from tfbridge.backends.selection import Backend
from tfbridge.errors import CorruptRecordError, FeatureError, RowError, remap_error_rows
from tfbridge.host.prefetch import thread_pool
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.format.shard import Shard
from tfbridge.records.sources.catalog import Catalog, ShardSlices
from tfbridge.records.sources.fetch import Fetcher

Part = TypeVar("Part")

_GROUP_BYTES = 2 << 20


class ShardScanner:
    """Reads whole shards of a catalog, in groups of records that have about `group_bytes`.

    With one thread, the groups are parsed in order.
    """

    def __init__(
        self,
        catalog: Catalog,
        backend: Backend,
        group_bytes: int | None = None,
        num_threads: int = 1,
    ) -> None:
        self._catalog = catalog
        self._slices = dict(zip(catalog.shards, catalog.stretches))
        self._check_crcs = backend.parser().check
        self._bulk = backend.bulk_reads()
        self._group_bytes = group_bytes or _GROUP_BYTES
        self._num_threads = num_threads

    def scan(
        self, shard: Shard, parse: Callable[[Payloads], Part], if_damaged: Part | None
    ) -> list[Part]:
        """Return what `parse` makes of each group. An error names its record.

        `if_damaged` is the part for one damaged record. With None, such a record is an error.
        """
        catalog = self._catalog_of_whole(shard)
        fetcher = Fetcher(catalog, in_order=True, bulk=self._bulk)
        read = functools.partial(self._read, fetcher, parse, if_damaged)
        with contextlib.closing(fetcher), thread_pool(self._num_threads) as pool:
            groups = self._group_records(catalog)
            results = map(read, groups) if self._num_threads == 1 else pool.map(read, groups)
            try:
                return [part for parts in results for part in parts]
            except RowError as failure:
                raise failure.at(catalog.describe(failure.row)) from None

    def _read(
        self,
        fetcher: Fetcher,
        parse: Callable[[Payloads], Part],
        if_damaged: Part | None,
        records: Ints,
    ) -> list[Part]:
        """Return the parts for these records. A `RowError` has a record's number."""
        try:
            with remap_error_rows(records):
                payloads = fetcher.fetch(records)
                self._check_crcs(payloads)
                refuse_long_lists(payloads)
                return [parse(payloads)]
        except RowError as failure:
            if if_damaged is None or not isinstance(failure.error, CorruptRecordError):
                raise
        # Halve the records until each damaged one stands alone.
        if len(records) == 1:
            return [if_damaged]
        halves = np.array_split(records, 2)
        return [part for half in halves for part in self._read(fetcher, parse, if_damaged, half)]

    def _catalog_of_whole(self, shard: Shard) -> Catalog:
        """Return a catalog of all of a shard. One split may take a part, and the next another."""
        part = self._slices[shard]
        whole = part._replace(records=range(part.num_records))
        catalog = Catalog(
            ShardSlices([whole]),
            disk_cache=self._catalog.disk_cache,
            salvages=self._catalog.salvages,
            index=self._catalog.index,
        )
        if catalog.shards[0].fingerprint != shard.fingerprint:
            raise FeatureError(f"{shard.path} has changed. Create the dataset again.")
        return catalog

    def _group_records(self, catalog: Catalog) -> list[Ints]:
        if not catalog.num_records:
            return []
        records = np.arange(catalog.num_records)
        _, offsets, _ = catalog.spans(records)
        group_starts = np.flatnonzero(np.diff(offsets // self._group_bytes)) + 1
        return np.split(records, group_starts)
