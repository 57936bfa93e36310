"""Timing how long a training loop waits for its batches, and saying why if that is long."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections import defaultdict
from collections.abc import Generator
from time import perf_counter
from typing import Any

from tfbridge.host import counters as stage
from tfbridge.host.counters import Counters, timed
from tfbridge.pipeline.stages import SkippedStep

_log = logging.getLogger("tfbridge")

_WINDOW_SECONDS = 60
_MAX_WAIT_SHARE = 0.25

# The stages that users see, and the finer ones that each includes.
_PUBLIC_STAGES = {
    "read": (stage.READ, stage.CRC),
    "decode": (stage.PARSE, stage.DECODE, stage.HAND_OVER),
    "transform": (stage.TRANSFORM, stage.PYTHON),
    "map_batches": (stage.MAP_BATCHES,),
    "copy": (stage.COPY,),
}
_PUBLIC_NAMES = {part: name for name, parts in _PUBLIC_STAGES.items() for part in parts}
_MORE_CORES = "Give each rank more cores, and leave num_threads unset."
_ADVICE = {
    stage.READ: 'On slow storage, use shuffle="stream". If the data fits in memory, use cache=.',
    stage.CRC: _MORE_CORES,
    stage.PARSE: f"Name only the features that you need. {_MORE_CORES}",
    stage.DECODE: f"{_MORE_CORES} Large JPEGs decode faster after `tfbridge optimize`.",
    stage.TRANSFORM: f"Ask for smaller output. {_MORE_CORES}",
    stage.HAND_OVER: "Making tensors takes the time: use larger batches, or read fewer features.",
    stage.PYTHON: (
        "Your transform or collate_fn runs in Python, on one thread in each process. Raise "
        "num_workers, or use a recipe such as Images, with steps that it knows."
    ),
    stage.MAP_BATCHES: "Raise num_workers, or pass on_threads=True if the function draws nothing.",
    stage.COPY: "Send fewer bytes to the device, as with a smaller dtype.",
}

Totals = dict[tuple[str, int], float]  # As from `Counters.totals`.


class LoopTimes:
    """Where the time of a loop over one pass has gone."""

    def __init__(self) -> None:
        self.counters = Counters()
        self.num_batches = 0
        self.seconds = 0.0  # From asking for the first batch to the latest answer.
        self.wait_seconds = 0.0

    def stats(self) -> dict[str, Any]:
        """Return what `Loader.stats` does."""
        busy = self.counters.busy_seconds()
        slowest = _slowest_stage(self.counters.totals())
        return {
            "batches": self.num_batches,
            "seconds": self.seconds,
            "wait_share": self.wait_seconds / self.seconds if self.seconds else 0.0,
            "stages": {
                name: sum(busy.get(part, 0.0) for part in parts)
                for name, parts in _PUBLIC_STAGES.items()
            },
            "bottleneck": _PUBLIC_NAMES.get(slowest),
        }


class _WaitAlarm:
    """Logs once if the loops over a dataset wait too much. A minute may span several passes."""

    def __init__(self) -> None:
        self._has_logged = False
        self._seconds = 0.0
        self._wait_seconds = 0.0

    def add(self, seconds: float, wait_seconds: float, counters: Counters) -> None:
        """Count one turn of the loop, of which it waited for `wait_seconds`."""
        self._seconds += seconds
        self._wait_seconds += wait_seconds
        if self._seconds < _WINDOW_SECONDS or self._has_logged:
            return
        share = self._wait_seconds / self._seconds
        slowest = _slowest_stage(counters.totals())
        if share > _MAX_WAIT_SHARE and slowest:
            self._has_logged = True
            _log.warning(
                "tfbridge: the loop has waited for data for %.0f%% of the last %.0f s. The slowest "
                "stage is %s. %s `tfbridge bench --dataset module:name` shows more.",
                100 * share,
                self._seconds,
                _PUBLIC_NAMES[slowest],
                _ADVICE[slowest],
            )
        self._seconds = 0.0
        self._wait_seconds = 0.0


_alarms: weakref.WeakKeyDictionary[object, _WaitAlarm] = weakref.WeakKeyDictionary()


def time_loop(
    batches: Generator[Any, None, None], times: LoopTimes, owner: object
) -> Generator[Any, None, None]:
    """Yield the batches, and count in `times` how long the loop waits for them.

    A long wait is logged once for each `owner`, which stands for the dataset.
    """
    alarm = _alarms.setdefault(owner, _WaitAlarm())
    end = object()
    with contextlib.closing(batches):
        started = perf_counter()
        while True:
            with timed(stage.WAIT, times.counters) as wait:
                batch = next(batches, end)
            seconds = perf_counter() - started
            if times.num_batches:  # The first wait is for opening files and starting workers.
                alarm.add(seconds - times.seconds, wait.seconds, times.counters)
            times.seconds = seconds
            times.wait_seconds += wait.seconds
            if batch is end:
                return
            times.num_batches += type(batch) is not SkippedStep
            yield batch
            del batch  # So that its memory can be reused for the next one.


def _slowest_stage(totals: Totals) -> str:
    """Return the stage that holds a loop up most, or "" if none has run.

    Work that threads share counts for less. Of the slowest public stage, it is the largest part.
    """
    delays: dict[str, float] = defaultdict(float)
    for (name, num_threads), seconds in totals.items():
        if name in _PUBLIC_NAMES:
            delays[name] += seconds / num_threads
    if not delays:
        return ""
    parts = max(_PUBLIC_STAGES.values(), key=lambda parts: sum(map(delays.__getitem__, parts)))
    return max(parts, key=delays.__getitem__)
