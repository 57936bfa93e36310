"""Running the functions of `map_batches` on batches that a device has finished.

They run in the loop's thread, as on the host, because the global generators are seeded for them.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace

import torch

from tfbridge.batches.nesting import map_leaves
from tfbridge.host.counters import Counters
from tfbridge.pipeline.definition import Pipeline
from tfbridge.pipeline.stages import RunsOn, StageCall
from tfbridge.plan.schedule import EpochPlan

Batches = Generator[object, None, None]


class NeedsHost(Exception):
    """At this `step`, a function did not do on the GPU what it does on the host."""

    def __init__(self, step: int, reason: str) -> None:
        self.step = step
        self.reason = reason


def map_on_device(
    pipeline: Pipeline, batches: Batches, plan: EpochPlan, device: torch.device, counters: Counters
) -> Batches:
    """Yield the batches after the pipeline's `batch_stages`. A GPU's generator is seeded too."""
    generators = [_generator_of(device)] if device.type == "cuda" else []
    apply = _join_stages(pipeline, plan, device, counters, generators)
    with contextlib.closing(batches):
        yield from map(apply, itertools.count(), batches)


def try_on_device(
    pipeline: Pipeline, batches: Batches, plan: EpochPlan, device: torch.device, counters: Counters
) -> Batches:
    """Do what `map_on_device` does, with functions that may have been written for the host.

    Raise `NeedsHost` if one fails, or draws from the GPU's generator, whose numbers differ.
    """
    if not pipeline.batch_stages:
        yield from batches
        return
    apply = _join_stages(pipeline, plan, device, counters, generators=())
    generator = _generator_of(device)
    with contextlib.closing(batches):
        for step, batch in enumerate(batches):
            state = generator.get_state()
            try:
                batch = apply(step, batch)
                has_drawn = not generator.get_state().equal(state)
            except Exception as error:
                raise NeedsHost(step, f"it raised {error!r}") from None
            finally:
                generator.set_state(state)
            if has_drawn:
                raise NeedsHost(step, "it would draw other random numbers")
            yield batch


def _join_stages(
    pipeline: Pipeline,
    plan: EpochPlan,
    device: torch.device,
    counters: Counters,
    generators: Sequence[torch.Generator],
) -> Callable[[int, object], object]:
    """Return the function that applies every stage to the batch of a step."""
    calls = [
        StageCall(replace(stage, runs_on=RunsOn.CONSUMER), number, plan, counters, 1, generators)
        for number, stage in enumerate(pipeline.batch_stages)
    ]

    def apply(step: int, batch: object) -> object:
        for call in calls:
            batch = call(step, batch)
        # A function may have added tensors of its own.
        return map_leaves(lambda leaf: leaf.to(device), batch) if calls else batch

    return apply


def _generator_of(device: torch.device) -> torch.Generator:
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return torch.cuda.default_generators[device.index]
