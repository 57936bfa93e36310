"""Reading chosen records, from any number of threads."""

from __future__ import annotations

import os
import resource
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfbridge import limits
from tfbridge.errors import CorruptRecordError, RowError
from tfbridge.records.catalog import Catalog
from tfbridge.records.framing import FOOTER, HEADER, OVERHEAD, RESTORE
from tfbridge.records.remote import CONNECTIONS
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
        self._downloads = ThreadPoolExecutor(CONNECTIONS, "tfbridge-read")
        weakref.finalize(self, _close_all, self._open, self._downloads)

    def fetch(self, records: NDArray[np.int64]) -> Frames:
        """Read each run of consecutive records with one system call, which releases the GIL."""
        shards, offsets, ends = self._catalog.spans(records)
        bounds = frame_bounds(ends - offsets)
        buffer = np.empty(bounds[-1], np.uint8)
        starts_run = np.ones(len(records) + 1, bool)
        starts_run[1:-1] = (offsets[1:] != ends[:-1]) | (shards[1:] != shards[:-1])
        firsts, cuts, data = (
            np.flatnonzero(starts_run[:-1]),
            bounds[starts_run].tolist(),
            buffer.data,
        )
        runs = zip(shards[firsts].tolist(), offsets[firsts].tolist(), cuts, cuts[1:])
        used: set[int] = set()
        if self._catalog.is_remote:
            list(
                self._downloads.map(lambda r: self._read(r[0], r[1], data[r[2] : r[3]], used), runs)
            )
        else:
            for shard, offset, start, end in runs:
                self._read(shard, offset, data[start:end], used)
        # Rewritten records of the same size would pass their CRCs.
        for number in used:
            self._catalog.shards[number].check_unchanged(self._open[number])
        return Frames(buffer, bounds[:-1] + HEADER.size, bounds[1:] - FOOTER.size)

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
                read_exactly(shard.path, descriptor, offset, into)
                shard.check_unchanged(descriptor)
            finally:
                if not is_kept:
                    os.close(descriptor)


def frame_bounds(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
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
