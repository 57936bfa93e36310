"""Reading runs of consecutive records from a shard, going on from where the last run ended."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Ints, bounds, owners
from tfbridge.errors import RESTORE, CorruptRecordError
from tfbridge.records.format.payloads import admitted
from tfbridge.records.format.shard import Shard
from tfbridge.records.format.walking import walk, whole_frame
from tfbridge.records.sources.catalog import Catalog

_SKIP_BYTES = 1 << 20


class HeldRun(NamedTuple):
    """Unchecked frames in memory. One that is over the limit has its size, and no bytes."""

    data: memoryview
    starts: Ints
    sizes: Ints


class Cursor:
    """A reader of one lane's runs, for one thread at a time.

    It keeps a file open only where it cannot seek: one that is compressed, or has no index.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._shard: Shard | None = None
        self._file: Any = None
        self._frames: Iterator[bytes] = iter(())
        self._position = 0  # In bytes, or with no index in records.

    def read(self, first: int, count: int) -> HeldRun:
        """Read `count` records of one shard, from the catalog's record `first` on."""
        catalog = self._catalog
        number = int(owners(catalog.first_records, first))
        shard, stretch = catalog.shards[number], catalog.stretches[number]
        within = stretch.records[first - int(catalog.first_records[number])]
        try:
            if catalog.is_indexed:
                run = self._indexed(shard, np.arange(first, first + count))
            else:
                frames = self._walked(shard, within, count)
                is_last = within + count == stretch.num_records
                if len(frames) < count or (is_last and next(self._frames, None) is not None):
                    raise stretch.miscounted("fewer" if len(frames) < count else "more")
                sizes = np.array(list(map(len, frames)))
                run = HeldRun(memoryview(b"".join(frames)), bounds(sizes)[:-1], sizes)
        except BaseException:
            self.close()
            raise
        if within + count == stretch.records.stop:
            self.close()
        return run

    def close(self) -> None:
        if self._shard is not None:
            self._shard = None
            self._file.close()

    def _indexed(self, shard: Shard, records: Ints) -> HeldRun:
        _, starts, ends = self._catalog.spans(records)
        sizes = ends - starts
        cuts = bounds(wanted := admitted(sizes))
        data = np.empty(cuts[-1], np.uint8).data
        stops = [*np.flatnonzero(wanted != sizes).tolist(), len(records)]
        for before, stop in zip([-1, *stops], stops):
            if into := data[cuts[before + 1] : cuts[stop]]:
                if shard.compression:
                    self._inflate(shard, int(starts[before + 1]), into)
                else:
                    shard.path.read_into(int(starts[before + 1]), into)
        return HeldRun(data, cuts[:-1], sizes)

    def _reopened(self, shard: Shard, position: int) -> bool:
        """Open the shard anew unless `position` lies ahead in it, and say whether it did."""
        if self._shard is shard and self._position <= position:
            return False
        self.close()
        self._file = shard.open(is_lenient=self._catalog.salvages)
        self._shard, self._position = shard, 0
        return True

    def _inflate(self, shard: Shard, start: int, into: memoryview) -> None:
        self._reopened(shard, start)
        for at in range(self._position, start, _SKIP_BYTES):
            self._file.read(min(_SKIP_BYTES, start - at))
        if self._file.readinto(into) < len(into):
            raise CorruptRecordError(f"{shard.path} is shorter than its index says. {RESTORE}")
        self._position = start + len(into)

    def _walked(self, shard: Shard, first: int, count: int) -> list[bytes]:
        if self._reopened(shard, first):
            self._frames = walk(shard.path, self._file, whole_frame)
        skipped, self._position = first - self._position, first + count
        return list(itertools.islice(self._frames, skipped, skipped + count))
