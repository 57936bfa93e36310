"""Reading chosen records at random, from any number of threads."""

from __future__ import annotations

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Bytes, Ints
from tfbridge.records.format.payloads import Payloads, frame_bounds
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.shared_spool import SharedSpool
from tfbridge.records.sources.spool import InflatedShards
from tfbridge.storage.descriptors import (
    release_descriptors,
    reserve_descriptor,
    share_of_descriptors,
)
from tfbridge.storage.local import read_exactly, will_need
from tfbridge.storage.location import CONNECTIONS


class BegunBatch(NamedTuple):
    """The parts of `Payloads`, which are filled except for the runs that are `left`."""

    buffer: Bytes
    starts: Ints
    ends: Ints
    left: Ints  # Rows of a shard, an offset in it, and a start and an end in the buffer.
    used: Ints  # The shards that were read.


class Fetcher:
    """A random reader of a catalog's records, which holds files open until `close`.

    `bulk` is `backends.numba.reads`, whose kernels do a batch's reads in one call, or None.
    """

    def __init__(self, catalog: Catalog, in_order: bool, bulk: Any = None) -> None:
        self._catalog, self._bulk = catalog, bulk
        self.inflated = InflatedShards(catalog) if in_order else SharedSpool(catalog)
        for shard in catalog.shards if catalog.is_remote else ():
            shard.path.forget()
        # The first files seen stay open and the rest are opened for each read. Under a shuffle
        # that hits as often as evicting would, and no thread closes what another is reading.
        self._descriptors = np.full(len(catalog.shards), -1)
        self._may_open = share_of_descriptors(8)
        self._opening = threading.Lock()
        self._checked: dict[int, bytes | None] = {}  # The status at each one's last check.
        self._downloads = ThreadPoolExecutor(CONNECTIONS, "tfbridge-read")

    def fetch(self, records: Ints) -> Payloads:
        """The records' frames, unchecked. Each run of consecutive ones takes one read."""
        catalog, begun = self._catalog, None
        if self._bulk is not None:
            limit = min(limits.current["record_bytes"], 2**62)
            begun = self._bulk.read_frames(
                catalog.table(), catalog.first_records, self._descriptors, records, limit
            )
        buffer, starts, ends, left, read_from = begun or self._nothing_read(records)
        self._check_unchanged(list(self.fill(buffer, left).union(read_from.tolist())))
        return Payloads(buffer, starts, ends)

    def fill(self, buffer: Bytes, runs: Ints) -> set[int]:
        """Read runs that are given as in `BegunBatch`. Returns the shards that stay open."""
        used: set[int] = set()

        def read(run: list[int]) -> None:
            self._read(run[0], run[1], buffer.data[run[2] : run[3]], used)

        list((self._downloads.map if self._catalog.is_remote else map)(read, runs.tolist()))
        return used

    def advise(self, records: Ints) -> None:
        """Tell the system that these records, of files that can seek, will be read soon."""
        self.advise_runs(_runs(*self._catalog.spans(records))[0])

    def advise_runs(self, runs: Ints) -> None:
        """The same for runs that are given as in `BegunBatch`."""
        for number in np.unique(runs[self._descriptors[runs[:, 0]] < 0, 0]).tolist():
            self._descriptor(number)
        if self._bulk is not None:
            runs = self._bulk.advise(self._descriptors, runs)
        for number, offset, start, end in runs.tolist():
            if (descriptor := self._descriptors.item(number)) < 0:
                self._catalog.shards[number].path.advise(offset, end - start)
            else:
                will_need(descriptor, offset, end - start)

    def close(self) -> None:
        self._downloads.shutdown(wait=False, cancel_futures=True)
        self.inflated.close()
        with self._opening:
            opened = self._descriptors[self._descriptors >= 0].tolist()
            self._descriptors[:], self._may_open = -1, 0
        for descriptor in opened:
            os.close(descriptor)
        release_descriptors(len(opened))

    def _nothing_read(self, records: Ints) -> BegunBatch:
        runs, bounds = _runs(*self._catalog.spans(records))
        unfilled = Payloads.framed(np.empty(bounds[-1], np.uint8), bounds)
        return BegunBatch(*unfilled, runs, runs[:0, 0])

    def _check_unchanged(self, numbers: list[int]) -> None:
        """Raise if an open file has changed: rewritten records would pass their CRCs."""
        descriptors = self._descriptors[numbers]
        statuses = self._bulk.statuses(descriptors) if self._bulk else [None] * len(numbers)
        for number, descriptor, status in zip(numbers, descriptors.tolist(), statuses):
            if status is None or status != self._checked.get(number):
                self._catalog.shards[number].path.check(descriptor)
                self._checked[number] = status

    def _read(self, number: int, offset: int, into: memoryview, used: set[int]) -> None:
        """Read one run. A shard that stays open is added to `used`, for the caller to check."""
        shard = self._catalog.shards[number]
        if shard.compression:
            return self.inflated.read_into(number, offset, into)
        if (descriptor := self._descriptor(number)) < 0:
            return shard.path.read_into(offset, into)
        used.add(number)
        read_exactly(shard.path, descriptor, offset, into)

    def _descriptor(self, number: int) -> int:
        """A shard's descriptor, which it opens if it still may, or else -1."""
        if (descriptor := self._descriptors.item(number)) < 0 < self._may_open:
            with self._opening:
                if (descriptor := self._descriptors.item(number)) < 0 < self._may_open:
                    descriptor = self._descriptors[number] = self._open(number)
        return int(descriptor)

    def _open(self, number: int) -> int:
        """Open a shard to keep it open. Return -1 if it is remote, or the process has too many."""
        path = self._catalog.shards[number].path
        if path.is_remote or not reserve_descriptor():
            return -1
        try:
            descriptor = path.descriptor()
        except BaseException:
            release_descriptors(1)
            raise
        self._may_open -= 1
        return descriptor


def _runs(shards: Ints, offsets: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """The runs of consecutive frames as in `BegunBatch`, and the frames' bounds in the buffer."""
    bounds = frame_bounds(ends - offsets)
    starts_run = np.ones(len(shards) + 1, bool)
    starts_run[1:-1] = (offsets[1:] != ends[:-1]) | (shards[1:] != shards[:-1])
    firsts, cuts = np.flatnonzero(starts_run[:-1]), bounds[starts_run]
    return np.stack([shards[firsts], offsets[firsts], cuts[:-1], cuts[1:]], axis=1), bounds
