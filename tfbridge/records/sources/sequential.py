"""Reading a shard in sequence, for the streaming shuffle.

A *run* is some ascending records of one shard. A *stream* reads one run after another, and goes on
from where the last ended, so that a compressed shard is decompressed only once.
"""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from tfbridge.arrays import Bytes, Ints, run_bounds, run_index
from tfbridge.errors import RESTORE, CorruptRecordError
from tfbridge.records.format.payloads import Payloads, readable_sizes
from tfbridge.records.format.shard import Shard
from tfbridge.records.format.walking import read_frame, walk
from tfbridge.records.sources.catalog import Catalog, ShardSlice
from tfbridge.records.sources.fetch import BulkReads

_SKIP_BYTES = 1 << 20
# Records that are not wanted are read along, where they make gaps of up to so many bytes.
_LOCAL_GAP = 1 << 17
_REMOTE_GAP = 1 << 20
_SIFTED_BYTES = 8 << 20  # The most that is read at once where there are such gaps.
# Unwanted bytes stay in a run if they are this few, as copying the rest out would cost more.
_MAX_UNWANTED_FRACTION = 0.25
_MAX_UNWANTED_BYTES = 1 << 20


class HeldRun(NamedTuple):
    """Unchecked frames in memory. One that is over the limit has its size, and no bytes."""

    data: memoryview
    starts: Ints
    sizes: Ints


def gather_spans(buffers: list[memoryview], spans: Ints, bulk: BulkReads | None) -> Bytes:
    """Join spans of buffers into one. Each row of `spans` is a buffer's number, start and end."""
    if bulk is not None:
        joined = bulk.gather(buffers, spans)
        if joined is not None:
            return joined
    pieces = [buffers[number][start:end] for number, start, end in spans.tolist()]
    return Payloads.joined(pieces).buffer


def group_nearby_records(catalog: Catalog, records: Ints) -> list[Ints]:
    """Split ascending records of one shard into groups that are each worth reading end to end."""
    distance = int(records[-1] - records[0])
    if distance < len(records):  # They are consecutive.
        return [records]
    mean_size = max(catalog.mean_size(int(records[0])), 1)
    max_gap = _REMOTE_GAP if catalog.is_remote else _LOCAL_GAP
    is_cut = np.diff(records) > max_gap // mean_size + 1
    if distance * mean_size >= _SIFTED_BYTES:
        block_numbers = (records - records[0]) * mean_size // _SIFTED_BYTES
        is_cut |= np.diff(block_numbers) > 0
    return np.split(records, np.flatnonzero(is_cut) + 1)


class Cursor:
    """A reader of one stream's runs, for one thread at a time.

    It keeps a file open only where it cannot seek: one that is compressed, or has no index.
    """

    def __init__(self, catalog: Catalog, bulk: BulkReads | None = None) -> None:
        self._catalog = catalog
        self._bulk = bulk
        self._shard: Shard | None = None  # The one that is open. The next three are of that.
        self._file: BinaryIO = io.BytesIO()
        self._frames: Iterator[bytes] = iter(())
        self._position = 0  # In bytes, or with no index in records.

    def read(self, records: Ints) -> HeldRun:
        """Read ascending records of one shard. Few of those between them are kept."""
        parts = [self._read_group(group) for group in group_nearby_records(self._catalog, records)]
        if len(parts) == 1:
            return parts[0]
        offsets = run_bounds([len(part.data) for part in parts])
        starts = np.concatenate([part.starts + offset for part, offset in zip(parts, offsets)])
        data = memoryview(b"".join(part.data for part in parts))
        return HeldRun(data, starts, np.concatenate([part.sizes for part in parts]))

    def close(self) -> None:
        if self._shard is not None:
            self._shard = None
            self._file.close()

    def _read_group(self, records: Ints) -> HeldRun:
        """Read from the first of these records to the last, and leave out the others."""
        rows = records - records[0]
        run = self._read_consecutive(int(records[0]), int(rows[-1]) + 1)
        if len(rows) == len(run.sizes):
            return run
        starts = run.starts[rows]
        sizes = run.sizes[rows]
        unwanted_bytes = int(run.sizes.sum() - sizes.sum())
        if unwanted_bytes <= min(len(run.data) * _MAX_UNWANTED_FRACTION, _MAX_UNWANTED_BYTES):
            return HeldRun(run.data, starts, sizes)
        held_sizes = np.diff(run.starts, append=len(run.data))[rows]
        spans = np.stack([np.zeros_like(rows), starts, starts + held_sizes], axis=1)
        data = gather_spans([run.data], spans, self._bulk).data
        return HeldRun(data, run_bounds(held_sizes)[:-1], sizes)

    def _read_consecutive(self, first: int, count: int) -> HeldRun:
        catalog = self._catalog
        number = int(run_index(catalog.first_records, first))
        shard = catalog.shards[number]
        part = catalog.stretches[number]
        first_in_file = part.records[first - int(catalog.first_records[number])]
        try:
            if catalog.is_indexed:
                run = self._read_indexed(shard, np.arange(first, first + count))
            else:
                run = self._read_unindexed(shard, part, first_in_file, count)
        except BaseException:
            self.close()
            raise
        if first_in_file + count == part.records.stop:
            self.close()
        return run

    def _read_indexed(self, shard: Shard, records: Ints) -> HeldRun:
        _, starts, ends = self._catalog.spans(records)
        sizes = ends - starts
        held_sizes = readable_sizes(sizes)
        bounds = run_bounds(held_sizes)
        data = np.empty(bounds[-1], np.uint8).data
        # One read takes all the records between two that are over the limit.
        oversized_rows = np.flatnonzero(held_sizes != sizes).tolist()
        first_row = 0
        for stop_row in [*oversized_rows, len(records)]:
            into = data[bounds[first_row] : bounds[stop_row]]
            if len(into):
                self._read_bytes(shard, int(starts[first_row]), into)
            first_row = stop_row + 1
        return HeldRun(data, bounds[:-1], sizes)

    def _read_bytes(self, shard: Shard, start: int, into: memoryview) -> None:
        """Fill `into` with a shard's uncompressed bytes from `start` on."""
        if not shard.compression:
            shard.path.read_into(start, into)
            return
        if not self._can_reach(shard, start):
            self._open(shard)
        for position in range(self._position, start, _SKIP_BYTES):
            self._file.read(min(_SKIP_BYTES, start - position))
        # The file is buffered, which `BinaryIO` does not declare.
        if self._file.readinto(into) < len(into):  # type: ignore[attr-defined]
            raise CorruptRecordError(f"{shard.path} is shorter than its index says. {RESTORE}")
        self._position = start + len(into)

    def _read_unindexed(self, shard: Shard, part: ShardSlice, first: int, count: int) -> HeldRun:
        """Walk to a file's record `first`, and read on. Check the count that the metadata gave."""
        if not self._can_reach(shard, first):
            self._open(shard)
            self._frames = walk(shard.path, self._file, read_frame)
        num_skipped = first - self._position
        self._position = first + count
        frames = list(itertools.islice(self._frames, num_skipped, num_skipped + count))
        if len(frames) < count:
            raise part.wrong_count_error("fewer")
        if first + count == part.num_records and next(self._frames, None) is not None:
            raise part.wrong_count_error("more")
        sizes = np.array(list(map(len, frames)))
        return HeldRun(memoryview(b"".join(frames)), run_bounds(sizes)[:-1], sizes)

    def _can_reach(self, shard: Shard, position: int) -> bool:
        """Return whether this shard is open, and `position` still lies ahead in it."""
        return self._shard is shard and self._position <= position

    def _open(self, shard: Shard) -> None:
        self.close()
        self._file = shard.open(is_lenient=self._catalog.salvages)
        self._shard = shard
        self._position = 0
