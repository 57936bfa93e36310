"""Keeping the windows of a streaming shuffle loaded just ahead of the batches that need them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

from tfbridge.arrays import Ints
from tfbridge.plan.schedule import Slots
from tfbridge.plan.stream import StreamPlan
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.fetch import BulkReads
from tfbridge.records.sources.held_windows import HeldWindows


class Stream:
    """With no `windows`, records are read from the files, which the system is asked to preload.

    Workers take batches in turn, so each needs a part of every window. Local plain files let each
    read just that part.
    """

    def __init__(
        self,
        plan: StreamPlan,
        catalogs: Sequence[Catalog],
        num_workers: int,
        is_cached: Callable[[Ints], bool],
        bulk: BulkReads | None,
    ) -> None:
        shards = [shard for catalog in catalogs for shard in catalog.shards]
        can_seek = not any(shard.is_remote or shard.compression for shard in shards)
        if num_workers > 1 and any(shard.is_remote and not shard.disk_cache for shard in shards):
            warnings.warn(
                f"each of the {num_workers} workers downloads all of this rank's records. Pass "
                "disk_cache= so that they share their downloads, or use num_workers=0.",
                stacklevel=1,
            )
        self._plan, self._is_cached, self._held = plan, is_cached, HeldWindows(catalogs, bulk)
        self.windows = None if can_seek and num_workers > 1 else self._held
        self._begun_until = 0

    def prepare(self, slots: Slots) -> None:
        needed = self._plan.windows(slots.places)
        for window in filter(None, [*needed, self._plan.window_after(needed[-1])]):
            if window.start >= self._begun_until:
                self._begun_until = window.stop
                if self._is_cached(window.records):
                    continue
                if self.windows is None:
                    self._held.advise(window.runs)
                else:
                    self._held.load(window.start, window.runs)

    def release_before(self, slots: Slots) -> None:
        self._held.release_before(self._plan.windows(slots.places[:1])[0].start)

    def close(self) -> None:
        self._held.close()
