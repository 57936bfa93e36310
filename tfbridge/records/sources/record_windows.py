"""Reading whole records: from the preloaded windows of a streaming shuffle, or else from files."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Ints, run_bounds, split_runs
from tfbridge.errors import remap_error_rows
from tfbridge.plan.schedule import RecordRun
from tfbridge.records.format.framing import FOOTER, HEADER
from tfbridge.records.format.payloads import Payloads, frame_bounds
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.fetch import BulkReads, Fetcher
from tfbridge.records.sources.held_windows import NOT_PRELOADED, HeldWindows, Preloaded
from tfbridge.records.sources.sequential import Cursor, HeldRun, gather_spans, group_nearby_records


class PayloadSlices(NamedTuple):
    """For each of some `records`, the `sizes` bytes of its payload from `starts` on."""

    records: Ints
    starts: Ints
    sizes: Ints

    def rows(self, rows: Ints) -> PayloadSlices:
        """Return only some of the slices."""
        return PayloadSlices(self.records[rows], self.starts[rows], self.sizes[rows])


class _WindowData(NamedTuple):
    buffers: list[memoryview]  # One for each run of records.
    spans: Ints  # For each record, in sorted order: the number of its buffer, its start and end.


class _Window(NamedTuple):
    records: Ints  # Sorted.
    data: Future[_WindowData]


class WindowedFetcher:
    """Fetches records from the windows that it has preloaded, and all others from a `Fetcher`.

    A window consists of runs of records. Each run belongs to a stream, which reads its runs in
    turn from one open file. One thread preloads, and any thread may fetch. `bulk`, if given, has
    kernels that do the reads and copies of a whole batch in one call.
    """

    def __init__(self, catalog: Catalog, in_order: bool, bulk: BulkReads | None = None) -> None:
        self._catalog = catalog
        self._bulk = bulk
        self._fetcher = Fetcher(catalog, in_order, bulk)
        self._held = HeldWindows[_Window](catalog.is_remote)
        self._cursors: dict[int, Cursor] = collections.defaultdict(lambda: Cursor(catalog, bulk))
        self._last_reads: dict[int, Future[None]] = {}  # By stream. They hold no data.

    def advise(self, samples: Ints) -> None:
        """Start to bring records into the page cache. Their reads will report any error."""
        if self._catalog.can_seek and len(samples):
            self._held.pool.submit(self._fetcher.advise, samples)

    def preload(self, runs: Sequence[RecordRun], wants_memory: bool) -> Preloaded:
        """Start to load a window. Without `wants_memory`, leave local files to the page cache."""
        if self._catalog.can_seek and not wants_memory:
            self._held.pool.submit(self._advise_runs, runs)
            return NOT_PRELOADED
        reads = [self._start_read(stream, records) for stream, records in runs]
        records = np.concatenate([records for _, records in runs])
        order = np.argsort(records, kind="stable")
        data = self._held.pool.submit(_collect_runs, reads, order)
        return self._held.hold(_Window(records[order], data))

    def fetch(self, records: Ints) -> Payloads:
        """Return the records as stored, each with its length and CRCs. Nothing is checked."""
        if not self._held.windows:
            return self._fetcher.fetch(records)
        buffers, spans, missing_rows = self._find_held(records)
        if len(missing_rows):
            with remap_error_rows(missing_rows):
                buffer, starts, ends = self._fetcher.fetch(records[missing_rows])
            spans[missing_rows] = _spans(len(buffers), starts - HEADER.size, ends + FOOTER.size)
            buffers.append(buffer.data)
        bounds = frame_bounds(spans[:, 2] - spans[:, 1])
        return Payloads.framed(gather_spans(buffers, spans, self._bulk), bounds)

    def fetch_slices(self, slices: PayloadSlices) -> list[memoryview]:
        """Return some bytes of each record's payload, and read no others. Nothing is checked."""
        buffers, spans, missing_rows = self._find_held(slices.records)
        read = self.fetch_slices_from_files(slices.rows(missing_rows))
        found = dict(zip(missing_rows.tolist(), read))
        starts = spans[:, 1] + HEADER.size + slices.starts
        for row, (start, size) in enumerate(zip(starts.tolist(), slices.sizes.tolist())):
            if row not in found:
                found[row] = buffers[spans[row, 0]][start : start + size]
        return [found[row] for row in range(len(spans))]

    def fetch_slices_from_files(self, slices: PayloadSlices) -> list[memoryview]:
        """Return the bytes as `fetch_slices` does, whatever the windows hold."""
        shards, frame_starts, _ = self._catalog.spans(slices.records)
        bounds = run_bounds(slices.sizes)
        buffer = np.empty(bounds[-1], np.uint8)
        offsets = frame_starts + HEADER.size + slices.starts
        self._fetcher.fill(buffer, np.stack([shards, offsets, bounds[:-1], bounds[1:]], axis=1))
        return split_runs(buffer.data, slices.sizes)

    def fetch_from_files(self, records: Ints) -> Payloads:
        """Return the records as `fetch` does, whatever the windows hold."""
        return self._fetcher.fetch(records)

    def close(self) -> None:
        """Close every file. That of a stream which is still downloading closes afterwards."""
        self._held.close()
        for stream, last_read in self._last_reads.items():
            last_read.add_done_callback(functools.partial(_close, self._cursors[stream]))
        self._fetcher.close()

    def _find_held(self, records: Ints) -> tuple[list[memoryview], Ints, Ints]:
        """Return the windows' buffers, each record's span in those, and the rows that have none."""
        buffers: list[memoryview] = []
        spans = np.zeros((len(records), 3), np.int64)
        missing_rows = np.arange(len(records))
        for window in self._held.windows:
            wanted = records[missing_rows]
            positions = np.searchsorted(window.records, wanted).clip(max=len(window.records) - 1)
            is_held = window.records[positions] == wanted
            if is_held.any():
                data = window.data.result()
                spans[missing_rows[is_held]] = data.spans[positions[is_held]] + [len(buffers), 0, 0]
                buffers += data.buffers
                missing_rows = missing_rows[~is_held]
            if not len(missing_rows):
                break
        return buffers, spans, missing_rows

    def _start_read(self, stream: int, records: Ints) -> Future[HeldRun]:
        previous = self._last_reads.get(stream)
        finished = Future[None]()
        self._last_reads[stream] = finished
        read = self._held.pool.submit(_read_after, previous, self._cursors[stream], records)
        read.add_done_callback(lambda _: finished.set_result(None))
        return read

    def _advise_runs(self, runs: Sequence[RecordRun]) -> None:
        catalog = self._catalog
        for _, records in runs:
            for neighbours in group_nearby_records(catalog, records):
                shards, starts, ends = catalog.spans(neighbours[[0, -1]])
                catalog.shards[shards[0]].path.advise(starts[0], ends[1] - starts[0])


def _read_after(previous: Future[None] | None, cursor: Cursor, records: Ints) -> HeldRun:
    if previous is not None:
        wait([previous])  # The pool takes tasks in order, so that one has begun.
    return cursor.read(records)


def _collect_runs(reads: list[Future[HeldRun]], order: Ints) -> _WindowData:
    runs = [read.result() for read in reads]
    spans = [_spans(number, run.starts, run.starts + run.sizes) for number, run in enumerate(runs)]
    return _WindowData([run.data for run in runs], np.concatenate(spans)[order])


def _spans(buffer_number: int, starts: Ints, ends: Ints) -> Ints:
    return np.stack([np.full(len(starts), buffer_number), starts, ends], axis=1)


def _close(cursor: Cursor, finished: Future[None]) -> None:
    cursor.close()
