"""Reading runs of records from a shard, going on from where the last run ended."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Bytes, Ints, run_bounds, run_index
from tfbridge.errors import RESTORE, CorruptRecordError
from tfbridge.records.format.payloads import Payloads, admitted
from tfbridge.records.format.shard import Shard
from tfbridge.records.format.walking import walk, whole_frame
from tfbridge.records.sources.catalog import Catalog

_SKIP_BYTES = 1 << 20
# Records that are not wanted are read along in gaps up to these sizes, so many bytes at a time.
_LOCAL_GAP, _REMOTE_GAP, _SIFTED_BYTES = 1 << 17, 1 << 20, 8 << 20
# Unwanted bytes stay in a run if they are this few, as copying the rest out would cost more.
_KEPT_SHARE, _KEPT_BYTES = 4, 1 << 20


class HeldRun(NamedTuple):
    """Unchecked frames in memory. One that is over the limit has its size, and no bytes."""

    data: memoryview
    starts: Ints
    sizes: Ints


def gathered(runs: list[memoryview], places: Ints, bulk: Any) -> Bytes:
    """Spans of `runs` in one buffer. Each row of `places` is a run's number, a start and an end."""
    joined = bulk.gather(runs, places) if bulk else None
    if joined is None:
        joined = Payloads.joined([runs[n][start:end] for n, start, end in places.tolist()]).buffer
    return joined


def near_each_other(catalog: Catalog, records: Ints) -> list[Ints]:
    """Ascending records of one shard, in groups that are each worth a read from end to end."""
    if records[-1] - records[0] < len(records):
        return [records]
    size = max(catalog.mean_size(int(records[0])), 1)
    is_cut = np.diff(records) > (_REMOTE_GAP if catalog.is_remote else _LOCAL_GAP) // size + 1
    if int(records[-1] - records[0]) * size >= _SIFTED_BYTES:
        is_cut |= np.diff((records - records[0]) * size // _SIFTED_BYTES) > 0
    return np.split(records, np.flatnonzero(is_cut) + 1)


class Cursor:
    """A reader of one lane's runs, for one thread at a time.

    It keeps a file open only where it cannot seek: one that is compressed, or has no index.
    """

    def __init__(self, catalog: Catalog, bulk: Any = None) -> None:
        self._catalog, self._bulk = catalog, bulk
        self._shard: Shard | None = None
        self._file: Any = None
        self._frames: Iterator[bytes] = iter(())
        self._position = 0  # In bytes, or with no index in records.

    def read(self, records: Ints) -> HeldRun:
        """Read ascending records of one shard. Few of those between them are kept."""
        parts = list(map(self._sifted, near_each_other(self._catalog, records)))
        if len(parts) == 1:
            return parts[0]
        cuts = run_bounds([len(own.data) for own in parts])
        starts = np.concatenate([own.starts + cut for own, cut in zip(parts, cuts)])
        data = memoryview(b"".join(own.data for own in parts))
        return HeldRun(data, starts, np.concatenate([own.sizes for own in parts]))

    def close(self) -> None:
        if self._shard is not None:
            self._shard = None
            self._file.close()

    def _sifted(self, records: Ints) -> HeldRun:
        rows = records - records[0]
        run = self._consecutive(int(records[0]), int(rows[-1]) + 1)
        if len(rows) == len(run.sizes):
            return run
        starts, sizes = run.starts[rows], run.sizes[rows]
        unwanted = int(run.sizes.sum() - sizes.sum())
        if unwanted <= min(len(run.data) // _KEPT_SHARE, _KEPT_BYTES):
            return HeldRun(run.data, starts, sizes)
        held = np.diff(run.starts, append=len(run.data))[rows]
        places = np.stack([np.zeros_like(rows), starts, starts + held], axis=1)
        data = gathered([run.data], places, self._bulk).data
        return HeldRun(data, run_bounds(held)[:-1], sizes)

    def _consecutive(self, first: int, count: int) -> HeldRun:
        catalog = self._catalog
        number = int(run_index(catalog.first_records, first))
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
                run = HeldRun(memoryview(b"".join(frames)), run_bounds(sizes)[:-1], sizes)
        except BaseException:
            self.close()
            raise
        if within + count == stretch.records.stop:
            self.close()
        return run

    def _indexed(self, shard: Shard, records: Ints) -> HeldRun:
        _, starts, ends = self._catalog.spans(records)
        sizes = ends - starts
        cuts = run_bounds(wanted := admitted(sizes))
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
