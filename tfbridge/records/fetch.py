"""Reading chosen records, from any number of threads."""

from __future__ import annotations

import os
import resource
import weakref
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfbridge.errors import CorruptRecordError
from tfbridge.records.catalog import Catalog
from tfbridge.records.framing import FOOTER, HEADER
from tfbridge.records.spool import InflatedShards


class Frames(NamedTuple):
    """Whole frames, unchecked, in a buffer of their own. Payload i is `starts[i]:ends[i]`."""

    buffer: NDArray[np.uint8]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]


class Fetcher:
    """Holds the files that one pass has open, and closes them when it is dropped."""

    def __init__(self, catalog: Catalog, in_order: bool) -> None:
        self._catalog = catalog
        self._inflated = InflatedShards(catalog, keep_all=not in_order)
        # The first files seen stay open and the rest are opened for each read. Under a shuffle
        # that hits as often as evicting would, and no thread closes what another is reading.
        self._open: dict[int, int] = {}
        soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_open = 1024 if soft_limit < 0 else min(soft_limit // 8, 1024)
        weakref.finalize(self, _close_all, self._open)

    def fetch(self, records: NDArray[np.int64]) -> Frames:
        """Read each run of consecutive records with one system call, which releases the GIL."""
        catalog = self._catalog
        offsets = catalog.offsets[records]
        bounds = np.zeros(len(records) + 1, np.int64)
        np.cumsum(catalog.offsets[records + 1] - offsets, out=bounds[1:])
        buffer = np.empty(bounds[-1], np.uint8)

        shards = np.searchsorted(catalog.first_records, records, "right") - 1
        starts_run = np.ones(len(records) + 1, bool)
        starts_run[1:-1] = (records[1:] != records[:-1] + 1) | (shards[1:] != shards[:-1])
        firsts = np.flatnonzero(starts_run[:-1])
        cuts = bounds[starts_run].tolist()
        shards = shards[firsts]
        within = offsets[firsts] - catalog.bases[shards] + catalog.skipped_bytes[shards]
        for shard, offset, start, end in zip(shards.tolist(), within.tolist(), cuts, cuts[1:]):
            self._read(shard, offset, buffer.data[start:end])
        return Frames(buffer, bounds[:-1] + HEADER.size, bounds[1:] - FOOTER.size)

    def _read(self, number: int, offset: int, into: memoryview) -> None:
        shard = self._catalog.shards[number]
        if shard.compression:
            spool, base = self._inflated.locate(number)
            _read_exactly(shard.path, spool.fileno(), base + offset, into)
            return
        descriptor = self._open.get(number)
        is_kept = descriptor is not None
        if descriptor is None:
            descriptor = os.open(shard.path, os.O_RDONLY)
            if len(self._open) < self._max_open:
                is_kept = self._open.setdefault(number, descriptor) == descriptor
        try:
            _read_exactly(shard.path, descriptor, offset, into)
            # Rewritten records of the same size would pass their CRCs.
            shard.check_unchanged(descriptor)
        finally:
            if not is_kept:
                os.close(descriptor)


def _read_exactly(path: str, descriptor: int, offset: int, into: memoryview) -> None:
    while into:
        try:
            count = os.preadv(descriptor, [into], offset)
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror} at byte offset {offset}", path) from None
        if count == 0:
            raise CorruptRecordError(
                f"{path} has changed since the dataset was created: it now ends before byte "
                f"offset {offset}. Restore the file, and create the dataset again."
            )
        into, offset = into[count:], offset + count


def _close_all(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
