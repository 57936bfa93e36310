"""Trying threads, workers and backends through a real DataLoader, and choosing among them."""

from __future__ import annotations

import itertools
import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from tfbridge.datasets.base import pipeline_of
from tfbridge.datasets.shards import TFRecordShards
from tfbridge.errors import TFBridgeError
from tfbridge.tools.common import progress

_log = logging.getLogger("tfbridge.bench")
_MAX_THREADS, _MAX_WORKERS = 32, 16
# A setting must be this much faster to be worth its extra processes, threads or arguments.
_CLEAR_GAIN = 1.1


class Setting(NamedTuple):
    """One combination of backend, `DataLoader` workers and threads to measure."""

    backend: str
    num_workers: int
    num_threads: int  # In each process.


class Outcome(NamedTuple):
    """The records a second in each trial of a setting, or the error that stopped it."""

    rates: list[float]
    error: str | None = None

    @property
    def rate(self) -> float:
        """The median of the trials' rates, or 0 if the setting failed."""
        return 0.0 if self.error else statistics.median(self.rates)


class Progress:
    """Shows each of `total` steps as it begins: in a bar on a terminal, or else in the log."""

    def __init__(self, total: int) -> None:
        self._bar, self._begun, self._total = progress("Starting", total, " steps"), 0, total

    def begin(self, step: str) -> None:
        self._bar.update(min(self._begun, 1))
        self._begun += 1
        if self._bar.disable:
            _log.info("tfbridge: step %d of %d: %s", self._begun, self._total, step)
        else:
            self._bar.set_description(step)

    def close(self) -> None:
        self._bar.close()


def label(setting: Setting) -> str:
    return f"{setting.backend}, workers {setting.num_workers}, threads {setting.num_threads}"


def settings_to_try(
    cores: int, backends: Sequence[str], workers: Sequence[int], threads: Sequence[int]
) -> list[Setting]:
    """Return the settings to measure: every combination of the values that are given.

    Empty `workers` or `threads` are chosen from `cores`. The first backend then gets counts that
    double up to the cores, and the others get only the largest, with workers and without.
    """

    def doubling(limit: int) -> list[int]:
        return sorted({min(2**power, limit) for power in range(limit.bit_length() + 1)})

    settings = []
    for backend in backends:
        own_workers = [0, *doubling(min(cores, _MAX_WORKERS))]
        own_threads = doubling(min(cores, _MAX_THREADS))
        if backend != backends[0]:
            own_workers, own_threads = [0, own_workers[-1]], own_threads[-1:]
        for count in workers or own_workers:
            share = [min(max(cores // count, 1), _MAX_THREADS)] if count else own_threads
            settings += [Setting(backend, count, own) for own in threads or share]
    return list(dict.fromkeys(settings))


def sweep(
    settings: Sequence[Setting],
    dataset_for: Callable[[Setting], TFRecordShards],
    seconds: float,
    rounds: int,
    bar: Progress,
) -> dict[Setting, Outcome]:
    """Return each setting's outcome over `rounds` trials of at least `seconds` each.

    Settings take turns, so that a drift in the machine's speed touches all alike.
    """
    outcomes = {setting: Outcome([]) for setting in settings}
    # No epoch is used twice, or later trials would find their records in the page cache.
    epochs = itertools.count(1 << 32)
    for setting in [*settings] * rounds:
        bar.begin(f"Trying {label(setting)}")
        if outcomes[setting].error is None:
            try:
                rate = _rate(dataset_for(setting), setting.num_workers, epochs, seconds)
                outcomes[setting].rates.append(rate)
            except RuntimeError as error:  # Workers die of a small /dev/shm, for one.
                if isinstance(error, TFBridgeError) or not setting.num_workers:
                    raise
                outcomes[setting] = Outcome([], str(error).strip().splitlines()[-1])
    return outcomes


def best(outcomes: dict[Setting, Outcome]) -> Setting:
    """Return the setting to use: of those near the fastest, the one with the fewest workers.

    Speed breaks a tie.
    """
    fastest = max(outcome.rate for outcome in outcomes.values())
    near = [own for own, outcome in outcomes.items() if outcome.rate * _CLEAR_GAIN >= fastest]
    return min(near, key=lambda own: (own.num_workers, -outcomes[own].rate))


def _rate(dataset: TFRecordShards, workers: int, epochs: Iterator[int], seconds: float) -> float:
    """Return the records a second that a `DataLoader` delivers in one trial, once warmed up."""
    loader = DataLoader(
        dataset, batch_size=None, num_workers=workers, persistent_workers=workers > 0
    )

    def sizes() -> Iterator[int]:
        batch_size: Any = pipeline_of(dataset).batching.size
        for epoch in epochs:
            dataset.set_epoch(epoch)
            for step, _ in enumerate(loader):
                yield min(batch_size, dataset.num_records - step * batch_size)

    # Workers deliver in waves, so whole waves are counted, and the first two are not.
    batches, wave = sizes(), max(workers, 1)
    sum(itertools.islice(batches, 2 * wave))
    count, started = 0, time.perf_counter()
    while not count or time.perf_counter() - started < seconds:
        count += sum(itertools.islice(batches, 2 * wave))
    return count / (time.perf_counter() - started)
