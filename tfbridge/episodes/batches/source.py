"""The source whose samples are frames. A frame's payload is the stored values in its windows."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Ints, run_bounds, run_index
from tfbridge.episodes.batches.windows import FramePositions, Windows, WindowSpec
from tfbridge.episodes.cells import CellReader, is_in_shard, ranges_of
from tfbridge.episodes.index.schema import CELL
from tfbridge.episodes.table import Episodes, Table
from tfbridge.errors import RowError, prefix_message
from tfbridge.features.cache import Cache
from tfbridge.pipeline.protocols import Prefetcher, Reader, SourceInfo
from tfbridge.pipeline.record_source import warn_of_repeated_downloads
from tfbridge.plan.schedule import BatchIndices, RecordRun
from tfbridge.records.sources.held_windows import Preloaded
from tfbridge.records.sources.ranges import Ranges
from tfbridge.records.sources.shared_spool import hold_spool
from tfbridge.records.sources.slow_storage import explain_slowness

# A streaming shuffle takes at most this many frames of an episode together. States depend on it.
_FRAMES_PER_RUN = 16


class FramePayloads(NamedTuple):
    """What was read for some frames.

    Attributes:
        positions: where each frame is in the table.
        stored: for each key whose values are not numbers in the table, the checked bytes of every
            row that the frames show. Rows that a cache holds are left out.
    """

    positions: FramePositions
    stored: dict[str, dict[int, memoryview]]


class FrameSource:
    """A `Source[FramePayloads]` of the frames of a table, which has a row for each step.

    `caches` has those of the decoder, by key. What they hold is neither read nor prefetched.
    """

    def __init__(
        self,
        episodes: Episodes,
        table: Table,
        windows: Windows,
        specs: Sequence[WindowSpec],
        caches: Mapping[str, Cache],
    ) -> None:
        catalog = episodes.catalog
        hold_spool(catalog)
        self.episodes = episodes
        self.table = table
        self.windows = windows
        self.caches = caches
        self.stored_specs = [
            spec for spec in specs if spec.key in table.keys and table.keys[spec.key].readers
        ]
        self.num_frames = int(table.frame_bounds[-1])
        self.counts_digest = _digest_frame_counts(table)
        self.frame_bytes = self._estimate_frame_bytes()
        if catalog.inflated_bytes:  # A compressed shard can only be read from its start.
            sequential_bounds = table.frame_bounds[catalog.first_records]
            stream_mark = "+shards"
        else:
            sequential_bounds = _split_episodes_into_runs(table.frame_bounds)
            stream_mark = ""
        self.info = SourceInfo(
            shard_bounds=sequential_bounds,
            num_bytes=self.frame_bytes * self.num_frames,
            digest=hashlib.sha256((catalog.digest + self.counts_digest).encode()).hexdigest()[:32],
            is_remote=catalog.is_remote,
            slowness=explain_slowness(catalog, self.num_frames, "frame"),
            stream_mark=stream_mark,
            samples=(catalog.samples,),
            catalogs=(catalog,),
        )

    def open(self, shuffle: bool | str, num_workers: int = 1) -> Reader[FramePayloads]:
        catalog = self.episodes.catalog
        warn_of_repeated_downloads(catalog, shuffle, num_workers)
        return _FrameReader(self, CellReader(catalog, in_order=shuffle is not True))

    @property
    def prefetched_specs(self) -> list[WindowSpec]:
        """The windows that can be read ahead. A goal cannot, because it is drawn later."""
        return [spec for spec in self.stored_specs if not spec.is_goal]

    def _estimate_frame_bytes(self) -> int:
        """Return about the most that a frame adds to a run of frames, with its windows."""
        step_bytes = self.episodes.catalog.num_bytes // int(self.episodes.lengths.sum())
        run = np.arange(_FRAMES_PER_RUN)[:, None]
        steps_shown = [len(np.unique(run + spec.offsets.ravel())) for spec in self.prefetched_specs]
        return step_bytes * max(steps_shown, default=_FRAMES_PER_RUN) // _FRAMES_PER_RUN


class _FrameReader:
    """The `Reader` of a `FrameSource`. It is its own `Prefetcher`."""

    def __init__(self, source: FrameSource, cells: CellReader) -> None:
        self._source = source
        self._table = source.table
        self._cells = cells

    @property
    def prefetcher(self) -> Prefetcher:
        return self

    def read(self, indices: BatchIndices) -> FramePayloads:
        positions = self._source.windows.positions(self._table, indices.records, indices.seeds)
        self._table.load(positions.episodes)
        stored: dict[str, dict[int, memoryview]] = {}
        for spec in self._source.stored_specs:
            stored.setdefault(spec.key, {}).update(self._read_window(spec, positions))
        return FramePayloads(positions, stored)

    def sizes(self, samples: Ints) -> Ints:
        return np.broadcast_to(np.int64(self._source.frame_bytes), len(samples))

    def describe(self, sample: int) -> str:
        (row,), (episode,) = self._table.rows(np.array([sample]))
        step = row - self._table.bounds[episode]
        return f"{self._source.episodes.describe(int(episode))}, step {step}"

    def close(self) -> None:
        self._cells.close()

    def advise(self, samples: Ints) -> None:
        self._cells.fetcher.advise(lambda: self._ranges_to_prefetch(samples))

    def preload(self, runs: Sequence[RecordRun], wants_memory: bool) -> Preloaded:
        frames = np.concatenate([run for _, run in runs])
        _, episodes = self._table.rows(frames)
        fetcher = self._cells.fetcher
        return fetcher.preload(np.unique(episodes), lambda: self._ranges_to_prefetch(frames))

    def _read_window(self, spec: WindowSpec, positions: FramePositions) -> dict[int, memoryview]:
        shown_rows, _ = spec.rows(positions)
        rows = self._uncached_rows(spec.key, shown_rows)
        if not len(rows):
            return {}
        table = self._table
        episodes = run_index(table.bounds, rows)
        try:
            values = self._cells.read(episodes, table.column(spec.key)[rows], table.heap)
        except RowError as failure:
            row = int(rows[failure.row])
            first_frame = int(np.argwhere(shown_rows == row)[0, 0])
            error = prefix_message(failure.error, table.describe_value(spec.key, row))
            raise RowError(first_frame, error) from None
        return dict(zip(rows.tolist(), values))

    def _uncached_rows(self, key: str, shown_rows: Ints) -> Ints:
        rows = np.unique(shown_rows)
        cache = self._source.caches.get(key)
        return cache.uncached(rows) if cache else rows

    def _ranges_to_prefetch(self, frames: Ints) -> Ranges:
        table = self._table
        positions = self._source.windows.positions(table, frames, np.zeros(len(frames), np.uint64))
        table.load(positions.episodes)
        all_episodes = [np.empty(0, np.int64)]
        all_cells = [np.empty(0, CELL)]
        for spec in self._source.prefetched_specs:
            shown_rows, _ = spec.rows(positions)
            rows = self._uncached_rows(spec.key, shown_rows)
            cells = table.column(spec.key)[rows]
            in_shard = is_in_shard(cells)
            all_episodes.append(run_index(table.bounds, rows[in_shard]))
            all_cells.append(cells[in_shard])
        return ranges_of(np.concatenate(all_episodes), np.concatenate(all_cells))


def _digest_frame_counts(table: Table) -> str:
    """Return a hash of which steps are frames. Saved states hold it."""
    digest = hashlib.sha256(table.bounds.astype("<i8").tobytes())
    if table.kept is not None:
        digest.update(table.kept.data)
    return digest.hexdigest()[:32]


def _split_episodes_into_runs(frame_bounds: Ints) -> Ints:
    """Cut each episode's frames into runs of equal length, and return the bounds of all runs."""
    lengths = np.diff(frame_bounds)
    run_counts = -(-lengths // _FRAMES_PER_RUN)
    episodes = np.arange(len(run_counts)).repeat(run_counts)  # One entry for each run.
    run_numbers = np.arange(len(episodes)) - run_bounds(run_counts)[episodes]
    starts = frame_bounds[episodes] + run_numbers * lengths[episodes] // run_counts[episodes]
    return np.append(starts, frame_bounds[-1])
