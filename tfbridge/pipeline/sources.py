"""The source of whole records. It is the one place where a pipeline checks their CRCs."""

from __future__ import annotations

import warnings

from tfbridge.arrays import Ints
from tfbridge.backends.selection import Backend
from tfbridge.pipeline.parts import Contents, Reader, ReaderWrapper
from tfbridge.records.format.payloads import DamagedFrames, Payloads
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.held_windows import HeldWindows
from tfbridge.records.sources.shared_spool import hold_spool
from tfbridge.records.sources.slow_storage import slowness


class RecordSource:
    """A `Source` whose samples are the records of a catalog."""

    def __init__(self, catalog: Catalog, backend: Backend) -> None:
        self.catalog, self.backend = catalog, backend
        hold_spool(catalog)
        facts = catalog.num_bytes, catalog.digest, catalog.is_remote
        slow = slowness(catalog, catalog.num_records)
        self.contents = Contents(catalog.first_records, *facts, slow, samples=(catalog.samples,))

    def open(self, shuffle: bool | str, num_workers: int = 1) -> Reader:
        catalog = self.catalog
        warn_of_downloads(catalog, shuffle, num_workers)
        held = HeldWindows(catalog, shuffle is not True, self.backend.bulk_reads())
        check = self.backend.parser().check

        def read(samples: Ints) -> Payloads:
            try:
                check(payloads := held.fetch(samples))
            except DamagedFrames as damage:  # It may have been damaged on its way to the cache.
                if not catalog.evict(samples[list(damage.errors)]):
                    raise
                check(payloads := held.fetch_again(samples))
            return payloads

        return ReaderWrapper(held, read=read, sizes=catalog.sizes, describe=catalog.describe)


def warn_of_downloads(catalog: Catalog, shuffle: bool | str, num_workers: int) -> None:
    """Warn if each worker is about to download the same windows."""
    if shuffle == "stream" and num_workers > 1 and catalog.is_remote and not catalog.disk_cache:
        warnings.warn(
            f"each of the {num_workers} workers downloads all of this rank's records. Pass "
            "disk_cache= so that they share their downloads, or use num_workers=0.",
            stacklevel=1,
        )
