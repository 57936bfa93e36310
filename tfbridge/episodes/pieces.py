"""Reading the large values of episodes by their places, and checking each by its own CRC."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import google_crc32c
import numpy as np

from tfbridge.arrays import Array, Bytes, Ints, bounds, owners
from tfbridge.episodes.index.columns import IN_HEAP, in_heap
from tfbridge.errors import RESTORE, CorruptRecordError, RowError, among
from tfbridge.host.prefetch import shut_down
from tfbridge.records.format.framing import HEADER
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.fetch import Fetcher

_SHARD_BITS = 44  # A position is a shard's number, above an offset in it.
# Values this near are one read. Neighbours are a few bytes apart, and a request is worth more.
_LOCAL_GAP, _REMOTE_GAP = 64, 4096
_PRELOADING_THREADS = 4


class _Runs(NamedTuple):
    """Stretches of shards in memory: from the positions `starts` to `ends`, at `cuts` in `data`."""

    starts: Ints
    ends: Ints
    cuts: Ints
    data: Bytes

    def take(self, starts: Ints, ends: Ints, found: list[Bytes | None]) -> None:
        """Fill those of `found` that these hold."""
        if not len(self.starts):
            return
        runs = owners(self.starts, starts)
        rows = np.flatnonzero((runs >= 0) & (ends <= self.ends[runs]))
        firsts = (self.cuts[runs] + starts - self.starts[runs])[rows]
        for row, first, size in zip(rows.tolist(), firsts.tolist(), (ends - starts)[rows].tolist()):
            found[row] = self.data[first : first + size]


class Pieces:
    """A reader of the values that cells point to in a catalog's records, open until `close`.

    One thread preloads and releases. Any may read.
    """

    def __init__(self, catalog: Catalog, in_order: bool) -> None:
        self._catalog, self._fetcher = catalog, Fetcher(catalog, in_order)
        self._pool = ThreadPoolExecutor(_PRELOADING_THREADS, "tfbridge-load-window")
        self._held: dict[int, tuple[set[int], Future[_Runs]]] = {}
        self._inflated: dict[int, list[int]] = {}

    def read(
        self, records: Ints, cells: Array, heap_of: Callable[[int], memoryview]
    ) -> list[memoryview]:
        """The bytes of each cell, given each record's heap. Raises `RowError` for a damaged one."""
        is_large = is_in_shard(cells)
        large = np.flatnonzero(is_large)
        with among(large):
            read = iter(self._checked(records[large], cells[large]) if len(large) else ())
        places = zip(is_large.tolist(), records.tolist(), cells.tolist())
        return [
            next(read).data if is_read else in_heap(heap_of(record), at, size)
            for is_read, record, (at, size, _) in places
        ]

    def _checked(self, records: Ints, cells: Array) -> list[Bytes]:
        starts, ends = self._positions(records, cells)
        found: list[Bytes | None] = [None] * len(cells)
        for episodes, window in self._held.values():
            # A window that is still on its way is waited for only if it may help.
            if any(own is None and record in episodes for own, record in zip(found, records)):
                window.result().take(starts, ends, found)
        if rows := [row for row, own in enumerate(found) if own is None]:
            self._fetched(starts[rows], ends[rows]).take(starts, ends, found)
        for row, (data, stored) in enumerate(zip(found, cells["crc"].tolist())):
            if (crc := google_crc32c.value(data)) != stored:
                problem = (
                    f"it is damaged: expected CRC {stored:#010x}, found {crc:#010x}. {RESTORE}"
                )
                self._catalog.evict(records[row : row + 1])
                raise RowError(row, CorruptRecordError(problem))
        return found  # type: ignore[return-value]

    def preload(self, key: int, records: Ints, cells: Callable[[], tuple[Ints, Array]]) -> bool:
        """Prepare for reads in these records, and say whether their values will be in memory.

        `cells` gives the arguments of those reads, and is called on another thread. Compressed
        shards are decompressed to disk, and local ones are left to the page cache.
        """
        catalog = self._catalog
        if catalog.inflated_bytes:
            shards = np.unique(owners(catalog.first_records, records)).tolist()
            self._reserve(
                {**self._inflated, key: [n for n in shards if catalog.shards[n].compression]}
            )
            for number in self._inflated[key]:
                self._pool.submit(self._fetcher.inflated.inflate, number)
            return False
        if not catalog.is_remote:
            self.advise(cells)
            return False
        window = self._pool.submit(lambda: self._fetched(*self._positions(*cells())))
        self._held = {**self._held, key: (set(records.tolist()), window)}
        return True

    def advise(self, cells: Callable[[], tuple[Ints, Array]]) -> None:
        """Start to bring values into the page cache. `cells` is as for `preload`."""

        def advise_now() -> None:
            self._fetcher.advise_runs(_as_runs(*self._merged(*self._positions(*cells()))))

        if self._catalog.can_seek:
            self._pool.submit(advise_now)

    def release_before(self, key: int) -> None:
        self._held = {own: held for own, held in self._held.items() if own >= key}
        self._reserve({own: shards for own, shards in self._inflated.items() if own >= key})

    def close(self) -> None:
        self._held = {}
        shut_down(self._pool, wait=not self._catalog.is_remote)
        self._fetcher.close()

    def _reserve(self, shards: dict[int, list[int]]) -> None:
        self._inflated = shards
        self._fetcher.inflated.reserve({number for own in shards.values() for number in own})

    def _positions(self, records: Ints, cells: Array) -> tuple[Ints, Ints]:
        shards, offsets, _ = self._catalog.spans(records)
        starts = (shards << _SHARD_BITS) + offsets + HEADER.size + cells["at"]
        return starts, starts + cells["size"]

    def _fetched(self, starts: Ints, ends: Ints) -> _Runs:
        starts, ends = self._merged(starts, ends)
        cuts = bounds(ends - starts)
        data = np.empty(cuts[-1], np.uint8)
        self._fetcher.fill(data, _as_runs(starts, ends))
        return _Runs(starts, ends, cuts, data)

    def _merged(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        order, gap = np.argsort(starts), _REMOTE_GAP if self._catalog.is_remote else _LOCAL_GAP
        starts, ends = starts[order], np.maximum.accumulate(ends[order])
        is_cut = np.ones(len(starts) + 1, bool)
        is_cut[1:-1] = starts[1:] > ends[:-1] + gap
        return starts[is_cut[:-1]], ends[is_cut[1:]]


def _as_runs(starts: Ints, ends: Ints) -> Ints:
    """Stretches between positions, as a `Fetcher` takes them."""
    cuts = bounds(ends - starts)
    return np.stack([*np.divmod(starts, 1 << _SHARD_BITS), cuts[:-1], cuts[1:]], axis=1)


def is_in_shard(cells: Array) -> Array:
    return (cells["at"] < IN_HEAP) & (cells["size"] > 0)
