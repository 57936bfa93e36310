"""The source whose samples are whole records. This is where a pipeline checks their CRCs."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from time import perf_counter

from tfbridge.arrays import Ints
from tfbridge.backends.selection import Backend
from tfbridge.errors import RowError
from tfbridge.host.counters import CRC, READ, count_as, is_timing, timed
from tfbridge.pipeline.protocols import Prefetcher, SourceInfo
from tfbridge.plan.schedule import BatchIndices
from tfbridge.records.format.payloads import DamagedFrames, Payloads
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.record_windows import PayloadSlices, WindowedFetcher
from tfbridge.records.sources.shared_spool import hold_spool
from tfbridge.records.sources.slow_storage import explain_slowness


class RecordSource:
    """A `Source[Payloads]` of the records of a catalog."""

    def __init__(self, catalog: Catalog, backend: Backend) -> None:
        self.catalog = catalog
        self.backend = backend
        hold_spool(catalog)
        self.info = SourceInfo(
            shard_bounds=catalog.first_records,
            num_bytes=catalog.num_bytes,
            digest=catalog.digest,
            is_remote=catalog.is_remote,
            slowness=explain_slowness(catalog, catalog.num_records),
            samples=(catalog.samples,),
            catalogs=(catalog,),
        )

    def open(self, shuffle: bool | str, num_workers: int = 1) -> RecordReader:
        warn_of_repeated_downloads(self.catalog, shuffle, num_workers)
        return RecordReader(self.catalog, self.backend, in_order=shuffle is not True)


class RecordReader:
    """The `Reader` of a `RecordSource`."""

    def __init__(self, catalog: Catalog, backend: Backend, in_order: bool) -> None:
        self._catalog = catalog
        self._fetcher = WindowedFetcher(catalog, in_order, backend.bulk_reads())
        self._check_crcs = backend.parser().check

    @property
    def prefetcher(self) -> Prefetcher:
        return self._fetcher

    def read(self, indices: BatchIndices) -> Payloads:
        records = indices.records
        try:
            return self._checked(self._fetcher.fetch, records)
        except DamagedFrames as damage:
            # The damage may be in the disk cache alone, so download those records once more.
            if not self._catalog.evict(records[list(damage.errors)]):
                raise
            return self._checked(self._fetcher.fetch_from_files, records)

    def read_slices(
        self, slices: PayloadSlices, check: Callable[[list[memoryview]], None]
    ) -> list[memoryview]:
        """Read parts of records. Their CRCs cannot tell damage, so `check` raises `RowError`."""
        with timed(READ):
            try:
                found = self._fetcher.fetch_slices(slices)
                check(found)
            except RowError:
                if not self._catalog.evict(slices.records):
                    raise
                found = self._fetcher.fetch_slices_from_files(slices)
                check(found)
        return found

    def sizes(self, samples: Ints) -> Ints:
        return self._catalog.sizes(samples)

    def describe(self, sample: int) -> str:
        return self._catalog.describe(sample)

    def close(self) -> None:
        self._fetcher.close()

    def _checked(self, fetch: Callable[[Ints], Payloads], records: Ints) -> Payloads:
        if not is_timing(READ):
            with timed(READ):
                return self._checked(fetch, records)
        payloads = fetch(records)
        started = perf_counter()
        self._check_crcs(payloads)
        count_as(CRC, perf_counter() - started)
        return payloads


def warn_of_repeated_downloads(catalog: Catalog, shuffle: bool | str, num_workers: int) -> None:
    """Warn if every worker is about to download the same windows."""
    if shuffle == "stream" and num_workers > 1 and catalog.is_remote and not catalog.disk_cache:
        warnings.warn(
            f"each of the {num_workers} workers downloads all of this rank's records. Pass "
            "disk_cache= so that they share their downloads, or use num_workers=0.",
            stacklevel=1,
        )
