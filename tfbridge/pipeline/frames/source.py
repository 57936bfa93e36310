"""The source whose samples are frames. It reads their large values, each by itself and checked."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Ints, bounds, owners
from tfbridge.episodes.index.columns import CELL
from tfbridge.episodes.pieces import Pieces, is_in_shard
from tfbridge.episodes.tables import Episodes, Table
from tfbridge.features.cache import Cache
from tfbridge.pipeline.frames.windows import Shown, Windows
from tfbridge.pipeline.parts import Contents
from tfbridge.pipeline.sources import warn_of_downloads
from tfbridge.plan.schedule import Run
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.sources.shared_spool import hold_spool
from tfbridge.records.sources.slow_storage import slowness

# A streaming shuffle takes at most this many frames of an episode together. States refer to it.
_FRAMES_A_STRETCH = 16


class FrameSource:
    """A `Source` of the frames of a table. `counts_digest` stands for which steps those are."""

    def __init__(
        self, episodes: Episodes, table: Table, windows: Windows, shown: Sequence[Shown]
    ) -> None:
        catalog, stored_steps = episodes.catalog, int(episodes.lengths.sum())
        self.episodes, self.catalog, self.table, self.windows = episodes, catalog, table, windows
        # Goals are left out: they are drawn later, and read by themselves.
        self.preloaded = [
            own
            for own in shown
            if not own.is_goal and own.key in table.keys and table.keys[own.key].readings
        ]
        self.caches: dict[str, Cache] = {}  # What they hold need not be read ahead.
        hold_spool(catalog)
        frames, kept = table.frame_bounds, table.kept
        self.num_frames = int(frames[-1])
        counts = hashlib.sha256(table.bounds.astype("<i8").tobytes())
        counts.update(b"" if kept is None else kept.data)
        self.counts_digest = counts.hexdigest()[:32]
        digest = hashlib.sha256((catalog.digest + self.counts_digest).encode()).hexdigest()[:32]
        # A compressed shard can only be read from its start, so it is streamed whole.
        is_whole = catalog.inflated_bytes > 0
        self.frame_bytes = self._frame_bytes(catalog.num_bytes // stored_steps)
        self.contents = Contents(
            frames[catalog.first_records] if is_whole else _stretches(frames),
            self.frame_bytes * self.num_frames,
            digest,
            catalog.is_remote,
            slowness(catalog, self.num_frames, "frame"),
            "+shards" * is_whole,
            (catalog.samples,),
        )

    def open(self, shuffle: bool | str, num_workers: int = 1) -> FrameReader:
        warn_of_downloads(self.catalog, shuffle, num_workers)
        return FrameReader(self, Pieces(self.catalog, shuffle is not True))

    def _frame_bytes(self, step_bytes: int) -> int:
        """About the most that a frame adds to a stretch of them, with the steps in its windows."""
        spread = np.arange(_FRAMES_A_STRETCH)[:, None]
        reached = (len(np.unique(spread + own.offsets.ravel())) for own in self.preloaded)
        return step_bytes * max(reached, default=_FRAMES_A_STRETCH) // _FRAMES_A_STRETCH


class FrameReader:
    """The `Reader` of a `FrameSource`. Its decoder asks for `values`, as a frame has no payload."""

    def __init__(self, source: FrameSource, pieces: Pieces) -> None:
        self._source, self._table, self._pieces = source, source.table, pieces

    def values(self, episodes: Ints, cells: Array) -> list[memoryview]:
        """The checked bytes of each cell, of episodes that are loaded. Raises `RowError`."""
        return self._pieces.read(episodes, cells, self._table.heap)

    def read(self, samples: Ints) -> Payloads:
        raise NotImplementedError("a frame is read value by value")

    def sizes(self, samples: Ints) -> Ints:
        return np.broadcast_to(np.int64(self._source.frame_bytes), len(samples))

    def describe(self, sample: int) -> str:
        (row,), (episode,) = self._table.rows(np.array([sample]))
        step = row - self._table.bounds[episode]
        return f"{self._source.episodes.describe(int(episode))}, step {step}"

    def advise(self, samples: Ints) -> None:
        self._pieces.advise(lambda: self._cells(self._steps(samples)))

    def preload(self, key: int, runs: Sequence[Run], is_wanted: bool) -> bool:
        steps = self._steps(np.concatenate([own for _, own in runs]))
        return self._pieces.preload(key, np.unique(steps.episodes), lambda: self._cells(steps))

    def release_before(self, key: int) -> None:
        self._pieces.release_before(key)

    def close(self) -> None:
        self._pieces.close()

    def _steps(self, frames: Ints) -> Any:
        return self._source.windows.steps(self._table, frames, np.zeros(len(frames), np.uint64))

    def _cells(self, steps: Any) -> tuple[Ints, Array]:
        """The episodes and the cells of the large values that some steps show."""
        self._table.load(steps.episodes)
        episodes, found = [np.empty(0, np.int64)], [np.empty(0, CELL)]
        for shown in self._source.preloaded:
            rows = np.unique(shown.rows(steps)[0])
            if cache := self._source.caches.get(shown.key):
                rows = cache.lacking(rows)
            own = self._table.column(shown.key)[rows]
            is_large = is_in_shard(own)
            episodes.append(owners(self._table.bounds, rows[is_large]))
            found.append(own[is_large])
        return np.concatenate(episodes), np.concatenate(found)


def _stretches(frame_bounds: Ints) -> Ints:
    """The bounds of each episode's frames, cut into stretches of equal length."""
    lengths = np.diff(frame_bounds)
    counts = -(-lengths // _FRAMES_A_STRETCH)
    episodes = np.arange(len(counts)).repeat(counts)
    within = np.arange(len(episodes)) - bounds(counts)[episodes]
    starts = frame_bounds[episodes] + within * lengths[episodes] // counts[episodes]
    return np.append(starts, frame_bounds[-1])
