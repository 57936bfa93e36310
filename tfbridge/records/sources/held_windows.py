"""Windows of a streaming shuffle in memory: loaded lane by lane, and served in any order."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.records.format.framing import FOOTER, HEADER
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.fetch import BulkReads, Payloads, frame_bounds
from tfbridge.records.sources.sequential import Cursor, Run, advise
from tfbridge.storage.remote import CONNECTIONS

_THREADS = 9

Runs = Sequence[tuple[int, int, int]]


class _Content(NamedTuple):
    data: list[memoryview]
    places: Ints  # For each record, in sorted order: its run, start and end.


class _Held(NamedTuple):
    records: Ints  # Sorted.
    content: Future[_Content]


class HeldWindows:
    """Records are numbered through the catalogs. One thread loads and releases; any may fetch."""

    def __init__(self, catalogs: Sequence[Catalog], bulk: BulkReads | None = None) -> None:
        self._catalogs, self._bulk = catalogs, bulk
        self._bases = np.cumsum([0, *(catalog.num_records for catalog in catalogs)])
        self._pool = ThreadPoolExecutor(_THREADS, "tfbridge-load-window")
        self._downloads = ThreadPoolExecutor(CONNECTIONS, "tfbridge-read")
        self._cursors: dict[int, Cursor] = collections.defaultdict(lambda: Cursor(self._downloads))
        self._last_of_lane: dict[int, Future[Any]] = {}
        self._held: dict[int, _Held] = {}

    def load(self, key: int, runs: Runs) -> None:
        futures = []
        for lane, first, count in runs:
            before, done = self._last_of_lane.get(lane), Future[None]()
            self._last_of_lane[lane] = done
            futures.append(self._pool.submit(self._read, self._cursors[lane], before, first, count))
            futures[-1].add_done_callback(lambda _, done=done: done.set_result(None))  # type: ignore[misc]
        records = np.concatenate([np.arange(first, first + count) for _, first, count in runs])
        order = np.argsort(records, kind="stable")
        held = _Held(records[order], self._pool.submit(_content, futures, order))
        self._held = {**self._held, key: held}

    def advise(self, runs: Runs) -> None:
        """In place of `load`, for a caller that reads local files itself."""
        for _, first, count in runs:
            self._pool.submit(advise, *self._located(first), count)

    def release_before(self, key: int) -> None:
        self._held = {own: held for own, held in self._held.items() if own >= key}

    def fetch(self, records: Ints) -> Payloads:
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
            raise LookupError(f"record {records[rows[0]]} is in no window that is held")
        bounds = frame_bounds(places[:, 2] - places[:, 1])
        buffer = self._bulk.gather(runs, places) if self._bulk else None
        if buffer is None:
            pieces = [runs[run][start:end] for run, start, end in places.tolist()]
            buffer = np.frombuffer(bytearray().join(pieces), np.uint8)
        return Payloads(buffer, bounds[:-1] + HEADER.size, bounds[1:] - FOOTER.size)

    def close(self) -> None:
        """Does not wait: a download may be sitting out its retries."""
        self._downloads.shutdown(wait=False, cancel_futures=True)
        self._pool.shutdown(wait=False, cancel_futures=True)
        for lane, last in self._last_of_lane.items():
            last.add_done_callback(lambda _, own=self._cursors[lane]: own.close())  # type: ignore[misc]
        self._held = {}

    def _located(self, record: int) -> tuple[Catalog, int]:
        source = int(np.searchsorted(self._bases, record, "right")) - 1
        return self._catalogs[source], record - int(self._bases[source])

    def _read(self, cursor: Cursor, before: Future[Any] | None, first: int, count: int) -> Run:
        if before is not None:
            wait([before])  # The pool takes tasks in order, so that one has begun.
        return cursor.read(*self._located(first), count)


def _content(futures: list[Future[Run]], order: Ints) -> _Content:
    runs = [future.result() for future in futures]
    places = [
        np.stack([np.full(len(run.bounds) - 1, number), run.bounds[:-1], run.bounds[1:]], axis=1)
        for number, run in enumerate(runs)
    ]
    return _Content([run.data for run in runs], np.concatenate(places)[order])
