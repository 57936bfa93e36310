"""Counting the time that a pass spends in each stage, on every thread. It is always on.

A stage is timed by a `with timed(...)` block, which costs about a microsecond. So time a batch or
an image, and never a small record. A block's time leaves out that of the blocks inside it.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from functools import partial
from time import perf_counter
from typing import Any

from tfbridge.host.upstream import is_profiling, profiler_range

READ = "read"
CRC = "CRC"
PARSE = "parse"
DECODE = "decode"
TRANSFORM = "transform"
HAND_OVER = "hand-over"  # Making tensors and collating them.
PYTHON = "python"  # The same, where it runs the user's transform or collate_fn.
MAP_BATCHES = "map_batches"
COPY = "copy"
WAIT = "wait"  # The loop's time in `next` that is in no other stage.

Seconds = dict[str, float]  # By stage.


class Counters:
    """The seconds that one pass has spent in each stage, and the samples that it has decoded."""

    def __init__(self) -> None:
        # By how many threads share the work, and by thread, so that none needs a lock.
        self._seconds: dict[tuple[int, int], Seconds] = defaultdict(partial(defaultdict, float))
        self._samples: dict[int, float] = defaultdict(float)

    def of_this_thread(self, num_threads: int) -> Seconds:
        """Return where this thread counts the time of work that `num_threads` share."""
        return self._seconds[num_threads, threading.get_ident()]

    def add(self, stage: str, num_threads: int, seconds: float) -> None:
        """Count time in a stage whose work `num_threads` share."""
        self.of_this_thread(num_threads)[stage] += seconds

    def add_samples(self, count: float) -> None:
        self._samples[threading.get_ident()] += count

    @property
    def num_samples(self) -> float:
        return sum(self._samples.copy().values())

    def totals(self) -> dict[tuple[str, int], float]:
        """Return the seconds by stage and by number of threads, as `add` takes them."""
        totals: dict[tuple[str, int], float] = defaultdict(float)
        for (num_threads, _), by_stage in self._seconds.copy().items():
            for stage, seconds in by_stage.copy().items():
                totals[stage, num_threads] += seconds
        return totals

    def busy_seconds(self) -> dict[str, float]:
        """Return the seconds of all threads in each stage that has any."""
        busy: dict[str, float] = defaultdict(float)
        for (stage, _), seconds in self.totals().items():
            busy[stage] += seconds
        return dict(busy)


class _ThreadState(threading.local):
    block: timed | None = None  # The innermost one that is open.


_thread = _ThreadState()


class timed:
    """A `with` block whose time counts for a stage. It is also a range in `torch.profiler`.

    The outermost block of a thread names the `counters`, and how many threads share its work. A
    block inside it has the same. Outside a pass, nothing is counted. Never yield inside a block.
    """

    __slots__ = ("_inner", "_outer", "_range", "_stage", "_started", "_totals", "seconds")

    def __init__(self, stage: str, counters: Counters | None = None, num_threads: int = 1) -> None:
        self._stage = stage
        outer = self._outer = _thread.block
        if counters is not None:
            self._totals: Seconds = counters.of_this_thread(num_threads)
        else:
            self._totals = outer._totals if outer else defaultdict(float)

    def __enter__(self) -> timed:
        _thread.block = self
        self._range: Any = None
        # Asking costs time, and an outer block without a range has had the answer.
        may_be_profiling = self._outer is None or self._outer._range is not None
        if may_be_profiling and is_profiling():
            self._range = profiler_range(f"tfbridge.{self._stage}")
            self._range.__enter__()
        self._inner = 0.0
        self._started = perf_counter()
        return self

    def __exit__(self, _type: object, _error: object, _traceback: object) -> None:
        seconds = self.seconds = perf_counter() - self._started
        if self._range is not None:
            self._range.__exit__(None, None, None)
        outer = _thread.block = self._outer
        if outer is not None:
            outer._inner += seconds
        self._totals[self._stage] += seconds - self._inner


def is_timing(stage: str) -> bool:
    """Return whether the open block counts for this stage already."""
    block = _thread.block
    return block is not None and block._stage == stage


def count_as(stage: str, seconds: float) -> None:
    """Move some of the open block's time to another stage. It is cheaper than an inner block."""
    block = _thread.block
    if block is not None:
        block._inner += seconds
        block._totals[stage] += seconds
