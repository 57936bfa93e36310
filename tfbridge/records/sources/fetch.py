"""Reading chosen records, from any number of threads."""

from __future__ import annotations

import os
import resource
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Bytes, Ints
from tfbridge.errors import CorruptRecordError, RowError
from tfbridge.records.format.framing import FOOTER, HEADER, OVERHEAD, RESTORE
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.spool import InflatedShards
from tfbridge.storage.remote import CONNECTIONS


class Payloads(NamedTuple):
    """Whole frames, unchecked, in a buffer of their own. Payload i is `starts[i]:ends[i]`."""

    buffer: Bytes
    starts: Ints
    ends: Ints


class Read(NamedTuple):
    """The parts of `Frames`, which are filled except for the runs that are `left`."""

    buffer: Bytes
    starts: Ints
    ends: Ints
    left: Ints  # Rows of a shard, an offset in it, and a start and an end in the buffer.
    used: Ints  # The shards that were read.


class BulkReads(Protocol):
    """See `backends.numba_reads`."""

    def read_frames(
        self,
        table: Ints,
        first_records: Ints,
        descriptors: Ints,
        records: Ints,
        max_bytes: int,
    ) -> Read | None: ...

    def gather(self, runs: list[memoryview], places: Ints) -> Bytes | None: ...

    def statuses(self, descriptors: Ints) -> Ints: ...


class Fetcher:
    """Holds the files that one pass has open, and closes them when it is dropped."""

    def __init__(self, catalog: Catalog, in_order: bool, bulk: BulkReads | None = None) -> None:
        self._catalog, self._bulk = catalog, bulk
        self._inflated = InflatedShards(catalog, keep_all=not in_order)
        # The first files seen stay open and the rest are opened for each read. Under a shuffle
        # that hits as often as evicting would, and no thread closes what another is reading.
        self._open: dict[int, int] = {}
        self._descriptors = np.full(len(catalog.shards), -1)  # The same, for bulk reads.
        self._checked: dict[int, bytes] = {}  # The status with which each last passed its check.
        soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_open = 1024 if soft_limit < 0 else min(soft_limit // 8, 1024)
        self._downloads = ThreadPoolExecutor(CONNECTIONS, "tfbridge-read")
        weakref.finalize(self, _close_all, self._open, self._downloads)

    def fetch(self, records: Ints) -> Payloads:
        """Read each run of consecutive records with one system call, which releases the GIL."""
        catalog, begun = self._catalog, None
        if self._bulk is not None:
            limit = min(limits.current["record_bytes"], 2**62)
            begun = self._bulk.read_frames(
                catalog.table(), catalog.first_records, self._descriptors, records, limit
            )
        buffer, starts, ends, left, read_from = begun or self._nothing_read(records)
        used = set(read_from.tolist())

        def read(run: list[int]) -> None:
            self._read(run[0], run[1], buffer.data[run[2] : run[3]], used)

        list((self._downloads.map if catalog.is_remote else map)(read, left.tolist()))
        self._check_unchanged(list(used))
        return Payloads(buffer, starts, ends)

    def _nothing_read(self, records: Ints) -> Read:
        shards, offsets, ends = self._catalog.spans(records)
        bounds = frame_bounds(ends - offsets)
        starts_run = np.ones(len(records) + 1, bool)
        starts_run[1:-1] = (offsets[1:] != ends[:-1]) | (shards[1:] != shards[:-1])
        firsts, cuts = np.flatnonzero(starts_run[:-1]), bounds[starts_run]
        runs = np.stack([shards[firsts], offsets[firsts], cuts[:-1], cuts[1:]], axis=1)
        buffer = np.empty(bounds[-1], np.uint8)
        return Read(buffer, bounds[:-1] + HEADER.size, bounds[1:] - FOOTER.size, runs, shards[:0])

    def _check_unchanged(self, numbers: list[int]) -> None:
        """Rewritten records of the same size would pass their CRCs."""
        descriptors = [self._open[number] for number in numbers]
        statuses = self._bulk.statuses(np.array(descriptors, np.int64)) if self._bulk else None
        is_known = statuses is not None and statuses.any(axis=1).all()
        for row, number in enumerate(numbers):
            status = statuses[row].tobytes() if statuses is not None and is_known else b""
            if not status or status != self._checked.get(number):
                self._catalog.shards[number].check_unchanged(descriptors[row])
                self._checked[number] = status

    def _read(self, number: int, offset: int, into: memoryview, used: set[int]) -> None:
        """Adds to `used` a shard that stays open, and that the caller must check for changes."""
        shard, descriptor = self._catalog.shards[number], self._open.get(number)
        if descriptor is not None:
            used.add(number)
            read_exactly(shard.path, descriptor, offset, into)
        elif shard.compression:
            spool, base = self._inflated.locate(number)
            read_exactly(shard.path, spool.fileno(), base + offset, into)
        elif shard.is_remote:
            into[:] = shard.download(offset, offset + len(into))
        else:
            descriptor, is_kept = shard.descriptor(), False
            try:
                if len(self._open) < self._max_open:
                    is_kept = self._open.setdefault(number, descriptor) == descriptor
                    self._descriptors[number] = self._open[number]
                read_exactly(shard.path, descriptor, offset, into)
                shard.check_unchanged(descriptor)
            finally:
                if not is_kept:
                    os.close(descriptor)


def frame_bounds(sizes: Ints) -> Ints:
    """Where frames of these sizes start when they are joined, and where the last ends."""
    if len(sizes) and sizes.max() - OVERHEAD > limits.current["record_bytes"]:
        row = int(sizes.argmax())
        raise RowError(row, limits.refusal("record_bytes", sizes[row] - OVERHEAD))
    if len(sizes) and sizes.min() < OVERHEAD:  # Only the index of a damaged file has these.
        problem = f"expected a record, found {sizes.min()} bytes of a damaged file. {RESTORE}"
        raise RowError(int(sizes.argmin()), CorruptRecordError(problem))
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def read_exactly(path: str, descriptor: int, offset: int, into: memoryview) -> None:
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


def _close_all(descriptors: dict[int, int], downloads: ThreadPoolExecutor) -> None:
    downloads.shutdown(wait=False, cancel_futures=True)
    for descriptor in descriptors.values():
        os.close(descriptor)
