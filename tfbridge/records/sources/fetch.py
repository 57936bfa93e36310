"""Reading chosen records at random, from any number of threads.

A *run* is consecutive bytes of one shard, which take a single read. An array of runs has a row for
each: the shard's number, the offset in that shard, and a start and an end in the batch's buffer.
"""

from __future__ import annotations

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Array, Bytes, Ints
from tfbridge.host.buffers import BufferPool
from tfbridge.records.format.payloads import Payloads, frame_bounds
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.shared_spool import SharedSpool
from tfbridge.records.sources.spool import InflatedShards
from tfbridge.storage.descriptors import (
    release_descriptors,
    reserve_descriptor,
    share_of_descriptors,
)
from tfbridge.storage.local import advise_readahead, read_exactly
from tfbridge.storage.location import CONNECTIONS

_SHARD_COLUMN = 0  # Of an array of runs.
_NOT_OPEN = -1  # In place of a descriptor.
_DESCRIPTOR_SHARES = 8  # A fetcher may use one of so many parts of the limit on open files.
_MAX_KERNEL_LIMIT = 2**62  # A user may set any limit, and a kernel takes an int64.


class PartlyReadBatch(NamedTuple):
    """The fields of a `Payloads` whose buffer is filled, except for the runs that are `left`."""

    buffer: Bytes
    starts: Ints
    ends: Ints
    left: Ints
    used: Ints  # The shards that were read.


class BulkReads(Protocol):
    """Kernels that each do a whole batch's system calls or copies, without the GIL.

    The module `backends/numba/reads.py` provides them. `descriptors` has each shard's, or -1.
    """

    def read_frames(
        self,
        table: Array,
        first_records: Ints,
        descriptors: Ints,
        records: Ints,
        max_bytes: int,
        pool: BufferPool,
        /,
    ) -> PartlyReadBatch | None:
        """Read those records that are in open files, given a `Catalog`'s table.

        Return None if a shard's offsets are not loaded yet, or a record's size must be refused.
        """

    def advise(self, descriptors: Ints, runs: Ints, /) -> Ints:
        """Do `advise_readahead` for the runs that are in open files, and return the others."""

    def statuses(self, descriptors: Ints, /) -> list[bytes | None]:
        """Return, for each of these files, bytes that change with its status, or None."""

    def gather(self, buffers: list[memoryview], spans: Ints, /) -> Bytes | None:
        """Join spans of buffers, or return None where Python would be quicker.

        Each row of `spans` is a buffer's number, a start and an end.
        """


class Fetcher:
    """A random reader of a catalog's records, which holds files open until `close`.

    `in_order` says that few shards are needed at a time, so that not all compressed ones must be
    kept decompressed. Without `bulk`, it reads from Python.
    """

    def __init__(self, catalog: Catalog, in_order: bool, bulk: BulkReads | None = None) -> None:
        self._catalog = catalog
        self._bulk = bulk
        self._buffers = BufferPool()
        self.inflated = InflatedShards(catalog) if in_order else SharedSpool(catalog)
        if catalog.is_remote:
            for shard in catalog.shards:
                shard.path.forget()
        # The first files seen stay open and the rest are opened for each read. Under a shuffle
        # that hits as often as evicting would, and no thread closes what another is reading.
        self._descriptors = np.full(len(catalog.shards), _NOT_OPEN)
        self._descriptors_left = share_of_descriptors(_DESCRIPTOR_SHARES)
        self._descriptors_lock = threading.Lock()
        self._checked_statuses: dict[int, bytes | None] = {}  # By shard.
        self._downloads = ThreadPoolExecutor(CONNECTIONS, "tfbridge-read")

    def fetch(self, records: Ints) -> Payloads:
        """Return the records with their frames, unchecked. Consecutive ones take one read."""
        catalog = self._catalog
        batch = None
        if self._bulk is not None:
            max_bytes = min(limits.current["record_bytes"], _MAX_KERNEL_LIMIT)
            batch = self._bulk.read_frames(
                catalog.table(),
                catalog.first_records,
                self._descriptors,
                records,
                max_bytes,
                self._buffers,
            )
        if batch is None:
            batch = self._unread_batch(records)
        open_shards = self.fill(batch.buffer, batch.left).union(batch.used.tolist())
        self._check_unchanged(list(open_shards))
        return Payloads(batch.buffer, batch.starts, batch.ends)

    def fill(self, buffer: Bytes, runs: Ints) -> set[int]:
        """Read runs into a buffer. Return the shards among them that stay open."""
        open_shards: set[int] = set()

        def read(run: list[int]) -> None:
            number, offset, start, end = run
            self._read_run(number, offset, buffer.data[start:end], open_shards)

        if self._catalog.is_remote:
            list(self._downloads.map(read, runs.tolist()))  # Wait for all, and raise their errors.
        else:
            for run in runs.tolist():
                read(run)
        return open_shards

    def advise(self, records: Ints) -> None:
        """Tell the system that these records, of files that can seek, will be read soon."""
        runs, _ = self._find_runs(records)
        self.advise_runs(runs)

    def advise_runs(self, runs: Ints) -> None:
        """Tell the system that these runs, of files that can seek, will be read soon."""
        shards = runs[:, _SHARD_COLUMN]
        for number in np.unique(shards[self._descriptors[shards] < 0]).tolist():
            self._open_if_allowed(number)
        if self._bulk is not None:
            runs = self._bulk.advise(self._descriptors, runs)
        for number, offset, start, end in runs.tolist():
            descriptor = self._descriptors.item(number)
            if descriptor < 0:
                self._catalog.shards[number].path.advise(offset, end - start)
            else:
                advise_readahead(descriptor, offset, end - start)

    def close(self) -> None:
        self._downloads.shutdown(wait=False, cancel_futures=True)
        self.inflated.close()
        with self._descriptors_lock:
            opened = self._descriptors[self._descriptors >= 0].tolist()
            self._descriptors[:] = _NOT_OPEN
            self._descriptors_left = 0
        for descriptor in opened:
            os.close(descriptor)
        release_descriptors(len(opened))

    def _find_runs(self, records: Ints) -> tuple[Ints, Ints]:
        """Return the runs that hold these records, and the bounds of their frames in the buffer."""
        shards, starts, ends = self._catalog.spans(records)
        bounds = frame_bounds(ends - starts)
        is_boundary = np.ones(len(shards) + 1, bool)
        is_boundary[1:-1] = (starts[1:] != ends[:-1]) | (shards[1:] != shards[:-1])
        first_rows = np.flatnonzero(is_boundary[:-1])
        cuts = bounds[is_boundary]
        runs = np.stack([shards[first_rows], starts[first_rows], cuts[:-1], cuts[1:]], axis=1)
        return runs, bounds

    def _unread_batch(self, records: Ints) -> PartlyReadBatch:
        runs, bounds = self._find_runs(records)
        buffer, starts, ends = Payloads.framed(np.empty(bounds[-1], np.uint8), bounds)
        return PartlyReadBatch(buffer, starts, ends, left=runs, used=np.empty(0, np.int64))

    def _check_unchanged(self, numbers: list[int]) -> None:
        """Raise if an open file has changed: rewritten records would pass their CRCs."""
        descriptors = self._descriptors[numbers]
        statuses: list[bytes | None] = [None] * len(numbers)  # None calls for a full check.
        if self._bulk is not None:
            statuses = self._bulk.statuses(descriptors)
        for number, descriptor, status in zip(numbers, descriptors.tolist(), statuses):
            if status is None or status != self._checked_statuses.get(number):
                self._catalog.shards[number].path.check(descriptor)
                self._checked_statuses[number] = status

    def _read_run(self, number: int, offset: int, into: memoryview, open_shards: set[int]) -> None:
        """Read one run. If its shard stays open, add it to `open_shards` for a later check."""
        shard = self._catalog.shards[number]
        if shard.compression:
            self.inflated.read_into(number, offset, into)
            return
        descriptor = self._open_if_allowed(number)
        if descriptor < 0:
            shard.path.read_into(offset, into)
            return
        open_shards.add(number)
        read_exactly(shard.path, descriptor, offset, into)

    def _open_if_allowed(self, number: int) -> int:
        """Return a shard's descriptor, which is opened if more are allowed, or else -1."""
        descriptor = self._descriptors.item(number)
        if descriptor < 0 and self._descriptors_left > 0:
            with self._descriptors_lock:
                descriptor = self._descriptors.item(number)  # Another thread may have opened it.
                if descriptor < 0 and self._descriptors_left > 0:
                    descriptor = self._open(number)
                    self._descriptors[number] = descriptor
        return int(descriptor)

    def _open(self, number: int) -> int:
        """Open a shard to keep it open. Return -1 if it is remote, or the process has too many."""
        path = self._catalog.shards[number].path
        if path.is_remote or not reserve_descriptor():
            return _NOT_OPEN
        try:
            descriptor = path.descriptor()
        except BaseException:
            release_descriptors(1)
            raise
        self._descriptors_left -= 1
        return descriptor
