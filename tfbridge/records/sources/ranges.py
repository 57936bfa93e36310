"""Reading parts of records, for a source whose samples need only a few values of a large one."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, cast

import numpy as np

from tfbridge.arrays import Bytes, Ints, run_bounds, run_index
from tfbridge.records.format.framing import HEADER
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.fetch import Fetcher
from tfbridge.records.sources.held_windows import NOT_PRELOADED, HeldWindows, Preloaded

_OFFSET_BITS = 44  # A position is a shard's number, above an offset in that shard.
# Ranges this near are read as one. A request to a remote store is worth more wasted bytes.
_LOCAL_GAP = 64
_REMOTE_GAP = 4096


class Ranges(NamedTuple):
    """Byte ranges in the payloads of records: range i is in `records[i]`, from `offsets[i]` on."""

    records: Ints
    offsets: Ints
    sizes: Ints


class _LoadedSpans(NamedTuple):
    """Parts of shards in memory: from the positions `starts` to `ends`, at `bounds` in `data`."""

    starts: Ints
    ends: Ints
    bounds: Ints
    data: Bytes

    def fill(self, found: list[Bytes | None], starts: Ints, ends: Ints) -> None:
        """Set `found[i]` to the bytes from `starts[i]` to `ends[i]`, wherever those are here."""
        if not len(self.starts):
            return
        spans = run_index(self.starts, starts)
        rows = np.flatnonzero((spans >= 0) & (ends <= self.ends[spans]))
        firsts = (self.bounds[spans] + starts - self.starts[spans])[rows]
        sizes = (ends - starts)[rows]
        for row, first, size in zip(rows.tolist(), firsts.tolist(), sizes.tolist()):
            found[row] = self.data[first : first + size]


class _Window(NamedTuple):
    records: set[int]
    spans: Future[_LoadedSpans]


class RangeFetcher:
    """Fetches byte ranges of a catalog's records, unchecked. It holds files open until `close`.

    One thread preloads, and any thread may fetch.
    """

    def __init__(self, catalog: Catalog, in_order: bool) -> None:
        self._catalog = catalog
        self._fetcher = Fetcher(catalog, in_order)
        self._held = HeldWindows[_Window](catalog.is_remote)
        self._reserved_shards: list[int] = []  # Once for each window that needs it.

    def fetch(self, ranges: Ranges) -> list[Bytes]:
        """Return the bytes of each range."""
        starts, ends = self._positions(ranges)
        found: list[Bytes | None] = [None] * len(starts)
        for window in self._held.windows:
            # A window that is still on its way is waited for only if it may help.
            missing = (record for record, data in zip(ranges.records, found) if data is None)
            if not window.records.isdisjoint(missing):
                window.spans.result().fill(found, starts, ends)
        if missing_rows := [row for row, data in enumerate(found) if data is None]:
            self._load(starts[missing_rows], ends[missing_rows]).fill(found, starts, ends)
        return cast("list[Bytes]", found)

    def advise(self, find_ranges: Callable[[], Ranges]) -> None:
        """Start to bring ranges into the page cache. Another thread calls `find_ranges`."""

        def advise_now() -> None:
            starts, ends = self._merge_neighbours(*self._positions(find_ranges()))
            self._fetcher.advise_runs(_as_runs(starts, ends))

        if self._catalog.can_seek:
            self._held.pool.submit(advise_now)

    def preload(self, records: Ints, find_ranges: Callable[[], Ranges]) -> Preloaded:
        """Start to load some ranges of these records. Another thread calls `find_ranges`.

        Only remote ranges are held in memory. Compressed shards are decompressed to disk, and
        local ones are left to the page cache.
        """
        if self._catalog.inflated_bytes:
            return self._decompress_shards(records)
        if not self._catalog.is_remote:
            self.advise(find_ranges)
            return NOT_PRELOADED
        spans = self._held.pool.submit(lambda: self._load(*self._positions(find_ranges())))
        return self._held.hold(_Window(set(records.tolist()), spans))

    def close(self) -> None:
        self._held.close()
        self._fetcher.close()

    def _decompress_shards(self, records: Ints) -> Preloaded:
        catalog = self._catalog
        inflated = self._fetcher.inflated
        shards = np.unique(run_index(catalog.first_records, records)).tolist()
        compressed = [number for number in shards if catalog.shards[number].compression]
        self._reserved_shards += compressed
        inflated.reserve(set(self._reserved_shards))
        for number in compressed:
            self._held.pool.submit(inflated.inflate, number)

        def release() -> None:
            for number in compressed:
                self._reserved_shards.remove(number)
            inflated.reserve(set(self._reserved_shards))

        return Preloaded(is_in_memory=False, release=release)

    def _positions(self, ranges: Ranges) -> tuple[Ints, Ints]:
        shards, frame_starts, _ = self._catalog.spans(ranges.records)
        starts = (shards << _OFFSET_BITS) + frame_starts + HEADER.size + ranges.offsets
        return starts, starts + ranges.sizes

    def _load(self, starts: Ints, ends: Ints) -> _LoadedSpans:
        starts, ends = self._merge_neighbours(starts, ends)
        bounds = run_bounds(ends - starts)
        data = np.empty(bounds[-1], np.uint8)
        self._fetcher.fill(data, _as_runs(starts, ends))
        return _LoadedSpans(starts, ends, bounds, data)

    def _merge_neighbours(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        gap = _REMOTE_GAP if self._catalog.is_remote else _LOCAL_GAP
        order = np.argsort(starts)
        starts = starts[order]
        ends = np.maximum.accumulate(ends[order])
        is_boundary = np.ones(len(starts) + 1, bool)
        is_boundary[1:-1] = starts[1:] > ends[:-1] + gap
        return starts[is_boundary[:-1]], ends[is_boundary[1:]]


def _as_runs(starts: Ints, ends: Ints) -> Ints:
    """Return the rows that a `Fetcher` takes: a shard, an offset, and a span in its buffer."""
    shards, offsets = np.divmod(starts, 1 << _OFFSET_BITS)
    bounds = run_bounds(ends - starts)
    return np.stack([shards, offsets, bounds[:-1], bounds[1:]], axis=1)
