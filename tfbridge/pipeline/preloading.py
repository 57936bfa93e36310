"""Keeping the windows of a streaming shuffle loaded just ahead of the batches that need them.

A window is a stretch of the epoch's order whose samples are read together, in sequence.
"""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tfbridge.pipeline.protocols import Prefetcher, Reader
from tfbridge.plan.schedule import BatchIndices, EpochPlan, Window
from tfbridge.plan.stream import NUM_STREAMS

# A pass holds two windows, and briefly three, and its batches need room too.
_WINDOWS_IN_BUDGET = 4


class _HeldWindow(NamedTuple):
    stop: int  # The place in the epoch after its last sample.
    memory_bytes: int
    release: Callable[[], None]


class Preloader:
    """Decides when each window is loaded and released, and counts it against `read_ahead`.

    A window is wanted in memory only if it fits, and only if this process `is_alone`: workers
    take batches in turn, so each needs just a part of it.
    """

    def __init__(
        self, plan: EpochPlan, reader: Reader[object], read_ahead: int, is_alone: bool
    ) -> None:
        self._plan = plan
        self._reader = reader
        self._read_ahead = read_ahead
        self._is_alone = is_alone
        self._held: collections.deque[_HeldWindow] = collections.deque()  # Oldest first.
        self._loaded_until = 0
        self._has_warned = False

    def load_ahead(
        self, groups: Iterable[BatchIndices], prefetcher: Prefetcher
    ) -> Iterator[BatchIndices]:
        """Yield each group once its windows, and the one after them, have begun to load."""
        for group in groups:
            for window in self._plan.windows_ahead(group.places):
                if window.start >= self._loaded_until:
                    self._loaded_until = window.stop
                    self._load(window, prefetcher)
            yield group

    def release_before(self, group: BatchIndices) -> None:
        """Release the windows that end before this group."""
        while self._held and self._held[0].stop <= group.places[0]:
            self._held.popleft().release()

    def bytes_left(self) -> int:
        """Return the part of `read_ahead` that the windows leave for batches."""
        return self._read_ahead - sum(window.memory_bytes for window in self._held)

    def _load(self, window: Window, prefetcher: Prefetcher) -> None:
        sizes = self._reader.sizes(window.records)
        num_bytes = int(sizes.sum())
        max_bytes = self._read_ahead // _WINDOWS_IN_BUDGET
        fits = num_bytes <= max_bytes
        preloaded = prefetcher.preload(window.runs, wants_memory=self._is_alone and fits)
        memory_bytes = num_bytes if preloaded.is_in_memory else 0
        self._held.append(_HeldWindow(window.stop, memory_bytes, preloaded.release))
        if preloaded.is_in_memory and not fits and not self._has_warned:
            self._has_warned = True
            _warn_of_large_window(num_bytes, len(sizes), int(sizes.max()), max_bytes)


def _warn_of_large_window(num_bytes: int, num_records: int, largest: int, max_bytes: int) -> None:
    # A window may have one record more than it is asked to, for each stream that it reads.
    advice = f"read_ahead={_WINDOWS_IN_BUDGET * (num_records + NUM_STREAMS) * largest} to allow it"
    num_fitting = max_bytes // largest - NUM_STREAMS
    if num_fitting > 0:
        advice = f"shuffle_window={num_fitting}, which changes the order, or {advice}"
    warnings.warn(
        f"a window of the streaming shuffle holds {num_bytes / 1e6:,.0f} MB, over a quarter of "
        f"read_ahead, and up to three are in memory. Pass {advice}.",
        stacklevel=1,
    )
