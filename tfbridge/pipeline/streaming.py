"""Keeping the windows of a streaming shuffle loaded just ahead of the batches that need them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator

from tfbridge.pipeline.parts import Reader
from tfbridge.plan.schedule import EpochPlan, Slots, Window
from tfbridge.plan.stream import LANES

# A pass holds two windows, and briefly three, and its batches need room too.
_WINDOWS_IN_BUDGET = 4


class Preloader:
    """The driver of a reader's `preload`, which counts held windows against the read-ahead budget.

    A window is wanted in memory only if it fits, and if this process is alone: workers take
    batches in turn, so each needs just a part of it.
    """

    def __init__(self, plan: EpochPlan, reader: Reader, read_ahead: int, is_alone: bool) -> None:
        self._plan, self._reader, self._read_ahead = plan, reader, read_ahead
        self._is_alone, self._has_warned = is_alone, False
        self._held: dict[int, int] = {}  # The bytes of each window, by its last place.
        self._begun_until = 0

    def ahead_of(self, groups: Iterable[Slots]) -> Iterator[Slots]:
        """Yield each group once its windows, and the one after, have begun to load."""
        for slots in groups:
            for window in self._plan.windows_ahead(slots.places):
                if window.start >= self._begun_until:
                    self._begun_until = window.stop
                    self._load(window)
            yield slots

    def release_before(self, slots: Slots) -> None:
        if self._held and min(self._held) < (place := int(slots.places[0])):
            self._held = {last: size for last, size in self._held.items() if last >= place}
            self._reader.release_before(place)

    def room(self) -> int:
        """The bytes of the budget that are left for batches."""
        return self._read_ahead - sum(self._held.values())

    def _load(self, window: Window) -> None:
        sizes, limit = self._reader.sizes(window.records), self._read_ahead // _WINDOWS_IN_BUDGET
        size = int(sizes.sum())
        self._held[window.stop - 1] = 0  # A reader may keep something on disk for it.
        if self._reader.preload(window.stop - 1, window.runs, self._is_alone and size <= limit):
            self._held[window.stop - 1] = size
            if size > limit and not self._has_warned:
                self._has_warned = True
                _warn_of_window(size, len(sizes), int(sizes.max()), limit)


def _warn_of_window(size: int, count: int, largest: int, limit: int) -> None:
    # A window may have one record more for each lane than it is asked to.
    advice = f"read_ahead={_WINDOWS_IN_BUDGET * (count + LANES) * largest} to allow it"
    if (fitting := limit // largest - LANES) > 0:
        advice = f"shuffle_window={fitting}, which changes the order, or {advice}"
    warnings.warn(
        f"a window of the streaming shuffle holds {size / 1e6:,.0f} MB, over a quarter of "
        f"read_ahead, and up to three are in memory. Pass {advice}.",
        stacklevel=1,
    )
