"""Stages: the functions that follow the decoder, and running each where it belongs."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tfbridge.batches.devices import copy_ahead
from tfbridge.batches.nesting import map_leaves
from tfbridge.batches.seeding import SeededFunction, generators_restored
from tfbridge.errors import add_location
from tfbridge.host.counters import MAP_BATCHES, Counters, timed
from tfbridge.host.prefetch import Job, run_ahead
from tfbridge.plan.hashing import BATCH, derive_key
from tfbridge.plan.schedule import EpochPlan

_POOL_SHARE_OF_READ_AHEAD = 4  # A quarter.


class RunsOn(enum.Enum):
    """Where a stage runs."""

    CONSUMER = enum.auto()  # The thread that iterates. Random generators are seeded for it.
    POOL = enum.auto()  # Background threads, ahead of the loop.
    DEVICE = enum.auto()  # The device of a `Loader`, after the batch is copied there.


@dataclass(frozen=True)
class Stage:
    """A named function of a batch, or with `per_sample` of one sample, and where it runs.

    A function of a sample always runs in the consumer's thread, before collation.
    """

    name: str
    function: Callable[[Any], Any]
    runs_on: RunsOn = RunsOn.CONSUMER
    per_sample: bool = False


class SkippedStep:
    """Takes the place of an item whose samples were all skipped, so that its step is counted."""


def reserved_bytes(stages: Sequence[Stage], read_ahead: int) -> int:
    """Return the part of `read_ahead` that is kept for batches which wait for the pool."""
    uses_pool = any(stage.runs_on is RunsOn.POOL for stage in stages)
    return read_ahead // _POOL_SHARE_OF_READ_AHEAD if uses_pool else 0


@contextlib.contextmanager
def run_on_host(
    stages: Sequence[Stage],
    batches: Iterator[object],
    plan: EpochPlan,
    steps: range,
    num_threads: int,
    max_bytes: int,
    counters: Counters,
) -> Iterator[Iterator[object]]:
    """Give the `batches` of these `steps` after each stage in turn. Threads end with the block."""
    num_pooled = sum(stage.runs_on is RunsOn.POOL for stage in stages)
    bytes_per_stage = max_bytes // max(num_pooled, 1)
    with contextlib.ExitStack() as running:
        for number, stage in enumerate(stages):
            if stage.runs_on is RunsOn.POOL:
                apply = StageCall(stage, number, plan, counters, num_threads)
                jobs = _pool_jobs(apply, steps, batches)
                results = run_ahead(jobs, num_threads, lambda: bytes_per_stage)
            else:
                results = _apply_in_turn(StageCall(stage, number, plan, counters), steps, batches)
            batches = running.enter_context(contextlib.closing(results))
        yield batches


def run_on_device(
    stages: Sequence[Stage],
    batches: Iterator[object],
    device: torch.device,
    is_masked: bool,
    counters: Counters,
) -> Generator[object, None, None]:
    """Copy each batch to the device, one batch ahead of the loop, and apply the stages there."""

    def finish(item: object) -> object:
        for stage in stages:
            item = _apply_to_batch(stage.function, item, is_masked)
        return item

    return copy_ahead(batches, device, finish, counters)


class StageCall:
    """Calls a stage on the batch of one step, and names that step in any error.

    `number` is the stage's among those that take a batch. `num_threads` share the calls. The
    `generators` are seeded as the global ones are.
    """

    def __init__(
        self,
        stage: Stage,
        number: int,
        plan: EpochPlan,
        counters: Counters,
        num_threads: int = 1,
        generators: Sequence[torch.Generator] = (),
    ) -> None:
        self._counters = counters
        self._num_threads = num_threads
        self._stage = stage
        self._number = number
        self._plan = plan
        # Threads share the global generators, so a stage on the pool cannot be seeded.
        is_seeded = stage.runs_on is RunsOn.CONSUMER
        self._seeded = SeededFunction(stage.function, generators) if is_seeded else None

    def __call__(self, step: int, item: object) -> object:
        schedule = self._plan.schedule
        # The position identifies the step, because a resumed pass counts its steps from 0.
        position = schedule.position_after(step)
        function = functools.partial(self._call_at, position)
        try:
            with timed(MAP_BATCHES, self._counters, self._num_threads):
                return _apply_to_batch(function, item, schedule.remainder == "mask")
        except Exception as error:
            location = f"step {position // schedule.global_batch} of epoch {self._plan.epoch}"
            add_location(error, location, "mapping the batch of")
            raise

    def _call_at(self, position: int, batch: object) -> object:
        if self._seeded is None:
            return self._stage.function(batch)
        plan = self._plan
        seed = derive_key(BATCH, plan.seed, plan.epoch, position, plan.schedule.rank, self._number)
        with generators_restored():
            return self._seeded(int(seed), batch)


def _apply_to_batch(function: Callable[[Any], Any], item: Any, is_masked: bool) -> Any:
    """Apply a function to the batch in an item, which is `(batch, valid)` if it is masked."""
    if type(item) is SkippedStep:
        return item
    if is_masked:
        batch, valid = item
        return function(batch), valid
    return function(item)


def _apply_in_turn(
    apply: StageCall, steps: range, batches: Iterable[object]
) -> Generator[object, None, None]:
    yield from map(apply, steps, batches)


def _pool_jobs(apply: StageCall, steps: range, batches: Iterable[object]) -> Iterator[Job]:
    try:
        for step, batch in zip(steps, batches):
            task = functools.partial(apply, step, batch)
            # The batch and the stage's result are in memory together.
            yield Job([task], lambda results: results[0], 2 * _num_bytes(batch))
    except Exception as error:
        # The error waits for its turn, so that the batches before it are not lost.
        yield Job([], functools.partial(_raise, error))


def _raise(error: Exception, results: list[Any]) -> None:
    raise error


def _num_bytes(batch: object) -> int:
    sizes: list[int] = []

    def note_size(leaf: object) -> object:
        sizes.append(getattr(leaf, "nbytes", 0))
        return leaf

    map_leaves(note_size, batch)
    return sum(sizes)
