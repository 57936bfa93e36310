"""Windows of a streaming shuffle in memory: loaded lane by lane, and served in any order."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.errors import among
from tfbridge.host.prefetch import shut_down
from tfbridge.plan.schedule import Run
from tfbridge.records.format.framing import FOOTER, HEADER
from tfbridge.records.format.payloads import Payloads, frame_bounds
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.fetch import Fetcher
from tfbridge.records.sources.sequential import Cursor, HeldRun, gathered, near_each_other

_THREADS = 9


class _Content(NamedTuple):
    data: list[memoryview]
    places: Ints  # For each record, in sorted order: its run, start and end.


class _Held(NamedTuple):
    records: Ints  # Sorted.
    content: Future[_Content]


class HeldWindows:
    """A reader that serves records from the windows it holds, and all others from a `Fetcher`.

    One thread preloads and releases. Any may fetch.
    """

    def __init__(self, catalog: Catalog, in_order: bool, bulk: Any = None) -> None:
        self._catalog, self._bulk, self._fetcher = catalog, bulk, Fetcher(catalog, in_order, bulk)
        self._pool = ThreadPoolExecutor(_THREADS, "tfbridge-load-window")
        self._cursors: dict[int, Cursor] = collections.defaultdict(lambda: Cursor(catalog, bulk))
        self._last_of_lane: dict[int, Future[Any]] = {}
        self._held: dict[int, _Held] = {}

    def preload(self, key: int, runs: Sequence[Run], is_wanted: bool) -> bool:
        """Start to load a window, and say whether it will be held.

        Unless it `is_wanted` in memory, files that can seek are left to the page cache.
        """
        if self._catalog.can_seek and not is_wanted:
            self._pool.submit(self._advise, runs)
            return False
        futures = []
        for lane, own in runs:
            before, done = self._last_of_lane.get(lane), Future[None]()
            self._last_of_lane[lane] = done
            futures.append(self._pool.submit(_read, self._cursors[lane], before, own))
            futures[-1].add_done_callback(lambda _, done=done: done.set_result(None))  # type: ignore[misc]
        records = np.concatenate([own for _, own in runs])
        order = np.argsort(records, kind="stable")
        held = _Held(records[order], self._pool.submit(_content, futures, order))
        self._held = {**self._held, key: held}
        return True

    def advise(self, records: Ints) -> None:
        """Start to bring records into the page cache. Their reads will report any error."""
        if self._catalog.can_seek and len(records):
            self._pool.submit(self._fetcher.advise, records)

    def release_before(self, key: int) -> None:
        self._held = {own: held for own, held in self._held.items() if own >= key}

    def fetch(self, records: Ints) -> Payloads:
        """The records' frames, unchecked."""
        if not self._held:
            return self._fetcher.fetch(records)
        places, rows = np.empty((len(records), 3), np.int64), np.arange(len(records))
        runs: list[memoryview] = []
        for held in self._held.values():
            at = np.searchsorted(held.records, records[rows]).clip(max=len(held.records) - 1)
            if (is_here := held.records[at] == records[rows]).any():
                content = held.content.result()
                places[rows[is_here]] = content.places[at[is_here]] + [len(runs), 0, 0]
                runs, rows = runs + content.data, rows[~is_here]
            if not len(rows):
                break
        if len(rows):
            with among(rows):
                buffer, starts, ends = self._fetcher.fetch(records[rows])
            places[rows] = _places(len(runs), starts - HEADER.size, ends + FOOTER.size)
            runs.append(buffer.data)
        cuts = frame_bounds(places[:, 2] - places[:, 1])
        return Payloads.framed(gathered(runs, places, self._bulk), cuts)

    def fetch_again(self, records: Ints) -> Payloads:
        """`fetch` from the files, whatever the windows hold."""
        return self._fetcher.fetch(records)

    def close(self) -> None:
        """Close every file. It waits for local reads, but a download may be sitting out retries."""
        self._held = {}
        shut_down(self._pool, wait=not self._catalog.is_remote)
        for lane, last in self._last_of_lane.items():
            last.add_done_callback(lambda _, own=self._cursors[lane]: own.close())  # type: ignore[misc]
        self._fetcher.close()

    def _advise(self, runs: Sequence[Run]) -> None:
        for own in (own for _, records in runs for own in near_each_other(self._catalog, records)):
            (number, _), starts, ends = self._catalog.spans(own[[0, -1]])
            self._catalog.shards[number].path.advise(starts[0], ends[1] - starts[0])


def _read(cursor: Cursor, before: Future[Any] | None, records: Ints) -> HeldRun:
    if before is not None:
        wait([before])  # The pool takes tasks in order, so that one has begun.
    return cursor.read(records)


def _content(futures: list[Future[HeldRun]], order: Ints) -> _Content:
    runs = [future.result() for future in futures]
    places = [_places(n, run.starts, run.starts + run.sizes) for n, run in enumerate(runs)]
    return _Content([run.data for run in runs], np.concatenate(places)[order])


def _places(run: int, starts: Ints, ends: Ints) -> Ints:
    return np.stack([np.full(len(starts), run), starts, ends], axis=1)
