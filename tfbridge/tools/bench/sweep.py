"""Trying threads, workers and backends through a real DataLoader, and choosing among them."""

from __future__ import annotations

import itertools
import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch.utils.data import DataLoader

from tfbridge.datasets.base import PlannedDataset, pipeline_of
from tfbridge.errors import TFBridgeError
from tfbridge.tools.common import progress

_log = logging.getLogger("tfbridge.bench")

_MAX_THREADS = 32
_MAX_WORKERS = 16
# A setting must be this much faster to be worth its extra processes, threads or arguments.
_MIN_SPEEDUP = 1.1
_FIRST_EPOCH = 1 << 32  # Far beyond those in which the stages were timed.


class Setting(NamedTuple):
    """One combination of backend, `DataLoader` workers and threads to measure."""

    backend: str
    num_workers: int
    num_threads: int  # In each process.

    @property
    def label(self) -> str:
        return f"{self.backend}, workers {self.num_workers}, threads {self.num_threads}"


class Outcome(NamedTuple):
    """The records a second in each trial of a setting, or the error that stopped it."""

    rates: list[float]
    error: str | None = None

    @property
    def rate(self) -> float:
        """The median of the trials' rates, or 0 if the setting failed."""
        if self.error:
            return 0.0
        return statistics.median(self.rates)


class Progress:
    """Shows each of `total` steps as it begins: in a bar on a terminal, or else in the log."""

    def __init__(self, total: int) -> None:
        self._bar = progress("Starting", total, " steps")
        self._num_begun = 0
        self._total = total

    def begin(self, step: str) -> None:
        if self._num_begun:
            self._bar.update()  # The previous step is done.
        self._num_begun += 1
        if self._bar.disable:
            _log.info("tfbridge: step %d of %d: %s", self._num_begun, self._total, step)
        else:
            self._bar.set_description(step)

    def close(self) -> None:
        self._bar.close()


def settings_to_try(
    cores: int, backends: Sequence[str], workers: Sequence[int], threads: Sequence[int]
) -> list[Setting]:
    """Return the settings to measure: every combination of the values that are given.

    Empty `workers` or `threads` are chosen from `cores`. The first backend then gets counts that
    double up to the cores, and the others get only the largest, with workers and without.
    """
    max_workers = min(cores, _MAX_WORKERS)
    max_threads = min(cores, _MAX_THREADS)
    settings = []
    for backend in backends:
        if backend == backends[0]:
            default_workers = [0, *_doubling_counts(max_workers)]
            threads_without_workers = _doubling_counts(max_threads)
        else:
            default_workers = [0, max_workers]
            threads_without_workers = [max_threads]
        for num_workers in workers or default_workers:
            if num_workers:
                cores_per_worker = max(cores // num_workers, 1)
                default_threads = [min(cores_per_worker, _MAX_THREADS)]
            else:
                default_threads = threads_without_workers
            for num_threads in threads or default_threads:
                settings.append(Setting(backend, num_workers, num_threads))
    return list(dict.fromkeys(settings))


def _doubling_counts(limit: int) -> list[int]:
    """Return 1, 2, 4 and on, ending with `limit`."""
    return sorted({min(2**power, limit) for power in range(limit.bit_length() + 1)})


def run_sweep(
    settings: Sequence[Setting],
    make_dataset: Callable[[str, int], PlannedDataset],
    seconds: float,
    rounds: int,
    steps: Progress,
) -> dict[Setting, Outcome]:
    """Return each setting's outcome over `rounds` trials of at least `seconds` each.

    `make_dataset` takes a backend and a number of threads. Settings take turns, so that a drift in
    the computer's speed touches all alike.
    """
    outcomes = {setting: Outcome([]) for setting in settings}
    # No epoch is used twice, or later trials would find their records in the page cache.
    epochs = itertools.count(_FIRST_EPOCH)
    for setting in list(settings) * rounds:
        steps.begin(f"Trying {setting.label}")
        if outcomes[setting].error is not None:
            continue
        try:
            rate = _rate(
                make_dataset(setting.backend, setting.num_threads),
                setting.num_workers,
                epochs,
                seconds,
            )
        except RuntimeError as error:  # Workers die of a small /dev/shm, for one.
            if isinstance(error, TFBridgeError) or not setting.num_workers:
                raise
            # A DataLoader relays a worker's error only as the text of its traceback, and the last
            # line of that has the cause.
            outcomes[setting] = Outcome([], str(error).strip().splitlines()[-1])
        else:
            outcomes[setting].rates.append(rate)
    return outcomes


def choose_setting(outcomes: dict[Setting, Outcome]) -> Setting:
    """Return the setting to use: of those near the fastest, the one with the fewest workers.

    Speed breaks a tie.
    """
    rates = {setting: outcome.rate for setting, outcome in outcomes.items()}
    top_rate = max(rates.values())
    near_top = [setting for setting, rate in rates.items() if rate * _MIN_SPEEDUP >= top_rate]
    return min(near_top, key=lambda setting: (setting.num_workers, -rates[setting]))


def _rate(dataset: PlannedDataset, workers: int, epochs: Iterator[int], seconds: float) -> float:
    """Return the records a second that a `DataLoader` delivers in one trial, once warmed up."""
    batch_sizes = _load_batches(dataset, workers, epochs)
    # Workers deliver in waves of one batch each, so only whole waves are counted.
    two_waves = 2 * max(workers, 1)

    def load_two_waves() -> int:
        return sum(itertools.islice(batch_sizes, two_waves))

    load_two_waves()  # To warm up.
    num_records = 0
    started = time.perf_counter()
    while not num_records or time.perf_counter() - started < seconds:
        num_records += load_two_waves()
    return num_records / (time.perf_counter() - started)


def _load_batches(dataset: PlannedDataset, workers: int, epochs: Iterator[int]) -> Iterator[int]:
    """Load epoch after epoch through a `DataLoader`, and yield the size of each batch."""
    loader = DataLoader(
        dataset, batch_size=None, num_workers=workers, persistent_workers=workers > 0
    )
    batch_size = pipeline_of(dataset).batching.size or 1
    for epoch in epochs:
        dataset.set_epoch(epoch)
        for step, _ in enumerate(loader):
            yield min(batch_size, dataset.num_records - step * batch_size)
