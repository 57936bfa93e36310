"""`map_batches`: the batch steps that are a user's functions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tfbridge.batches.devices import each_leaf
from tfbridge.batches.seeding import SeededFunction, generators_restored
from tfbridge.errors import add_place
from tfbridge.host.prefetch import Job, run_ahead
from tfbridge.pipeline.parts import Nothing
from tfbridge.plan.hashing import BATCH, derive_key
from tfbridge.plan.schedule import EpochPlan

_SHARE_OF_BUDGET = 4


class BatchMap(NamedTuple):
    """A function of a batch, and whether it may run on threads."""

    function: Callable[[Any], Any]
    on_threads: bool


def reserved_for(maps: Sequence[BatchMap], read_ahead: int) -> int:
    """The part of the budget that is kept for batches that wait for a function on threads."""
    return read_ahead // _SHARE_OF_BUDGET if any(own.on_threads for own in maps) else 0


@contextlib.contextmanager
def mapped(
    batches: Iterator[Any],
    maps: Sequence[BatchMap],
    plan: EpochPlan,
    steps: range,
    num_threads: int,
    room: int,
) -> Iterator[Iterator[Any]]:
    """The `batches` of these steps, after each function in turn. Threads end with the block."""
    share = room // max(sum(batch_map.on_threads for batch_map in maps), 1)
    with contextlib.ExitStack() as stages:
        for number, batch_map in enumerate(maps):
            apply = functools.partial(_applied, _with_seed(batch_map), number, plan)
            stage: Generator[Any, None, None]
            if batch_map.on_threads:
                stage = run_ahead(_jobs(apply, steps, batches), num_threads, lambda: share)
            else:
                stage = _in_turn(apply, steps, batches)
            batches = stages.enter_context(contextlib.closing(stage))
        yield batches


def _with_seed(batch_map: BatchMap) -> Callable[[int, Any], Any]:
    """Return the function as one of a seed and a batch. On threads, it cannot be seeded."""
    if batch_map.on_threads:
        return lambda _, batch: batch_map.function(batch)
    return generators_restored()(SeededFunction(batch_map.function).__call__)


def _applied(
    function: Callable[[int, Any], Any], number: int, plan: EpochPlan, step: int, item: Any
) -> Any:
    if type(item) is Nothing:
        return item
    schedule = plan.schedule
    # The position stands for the step, as a resumed pass counts its steps from 0.
    position, is_masked = schedule.position_after(step), schedule.remainder == "mask"
    seed = int(derive_key(BATCH, plan.seed, plan.epoch, position, schedule.rank, number))
    try:
        return (function(seed, item[0]), item[1]) if is_masked else function(seed, item)
    except Exception as error:
        step = position // schedule.global_batch
        add_place(error, f"step {step} of epoch {plan.epoch}", "mapping the batch of")
        raise


def _in_turn(
    apply: Callable[[int, Any], Any], steps: range, batches: Iterable[Any]
) -> Generator[Any, None, None]:
    yield from map(apply, steps, batches)


def _jobs(apply: Callable[[int, Any], Any], steps: range, batches: Iterable[Any]) -> Iterator[Job]:
    try:
        for step, batch in zip(steps, batches):
            task = functools.partial(apply, step, batch)
            yield Job([task], lambda results: results[0], 2 * _num_bytes(batch))
    except Exception as error:  # It waits for its turn, so that the batches before it are not lost.
        yield Job([], functools.partial(_raise, error))


def _raise(error: Exception, _: Any) -> None:
    raise error


def _num_bytes(batch: Any) -> int:
    sizes: list[int] = []

    def note(leaf: Any) -> Any:
        sizes.append(getattr(leaf, "nbytes", 0))
        return leaf

    each_leaf(note, batch)
    return sum(sizes)
