"""Loading the windows of a streaming shuffle in the background, and holding them until released.

A window is a stretch of the epoch's order whose samples are read together, in sequence.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

from tfbridge.host.prefetch import shut_down

Window = TypeVar("Window")

_NUM_THREADS = 9  # One for each stream that a window reads, and one that waits for them.


class Preloaded(NamedTuple):
    """A window that has begun to load: whether it will be in memory, and how to let it go."""

    is_in_memory: bool
    release: Callable[[], None]


NOT_PRELOADED = Preloaded(is_in_memory=False, release=lambda: None)


class HeldWindows(Generic[Window]):
    """The windows that one reader holds, and the `pool` of threads that loads them.

    One thread holds and releases. Any thread may read `windows`, which is replaced, never edited.
    """

    def __init__(self, is_remote: bool) -> None:
        self.windows: tuple[Window, ...] = ()
        self.pool = ThreadPoolExecutor(_NUM_THREADS, "tfbridge-load-window")
        self._is_remote = is_remote

    def hold(self, window: Window) -> Preloaded:
        """Keep a window in memory until the result is released."""
        self.windows = (*self.windows, window)
        return Preloaded(is_in_memory=True, release=functools.partial(self._release, window))

    def close(self) -> None:
        """Drop the windows. Wait for local reads, but not for a download, which may be retrying."""
        self.windows = ()
        shut_down(self.pool, wait=not self._is_remote)

    def _release(self, released: Window) -> None:
        self.windows = tuple(window for window in self.windows if window is not released)
