"""Where one thread's time goes, measured inside the real pipeline."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tfbridge.pipeline.decoders import Decoded, Decoder
from tfbridge.pipeline.pipeline import Pipeline
from tfbridge.pipeline.topology import Topology
from tfbridge.plan.schedule import Slots
from tfbridge.recipes.recipe import Recipe
from tfbridge.records.sources.held_windows import HeldWindows

STAGES = READ, CRC, PARSE, DECODE, TRANSFORM, HAND_OVER = (
    "read",
    "CRC",
    "parse",
    "decode",
    "transform",
    "hand-over",
)
_TASK = "task"
_MIN_BATCHES = 3


class _Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.decoded = self.handed_over = 0

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            try:
                return function(*arguments)
            finally:
                self.seconds[stage] += time.perf_counter() - started

        return call


class _Timed:
    """Stands in for a backend's module, with some of its functions on the clock."""

    def __init__(self, module: Any, clock: _Clock, **stages: str) -> None:
        vars(self).update(vars(module))
        for name, stage in stages.items():
            setattr(self, name, clock.timed(stage, getattr(module, name)))


@dataclasses.dataclass(frozen=True)
class _TimedPipeline(Pipeline):
    clock: _Clock = dataclasses.field(default_factory=_Clock)

    def decoder(self, windows: HeldWindows | None = None, base: int = 0) -> Decoder:
        decoder: Any = super().decoder(windows, base)
        clock, task = self.clock, self.clock.timed(_TASK, decoder._located)

        def counted(work: Any, records: Any) -> Any:
            clock.decoded += len(records)
            return task(work, records)

        decoder._located, decoder._fetch = counted, clock.timed(READ, decoder._fetch)
        decoder._parser = _Timed(decoder._parser, clock, check=CRC, parse=PARSE, parse_lists=PARSE)
        if self.decodes_images:
            decoder._pixels = _Timed(
                decoder._pixels, clock, sample_crops=TRANSFORM, render=TRANSFORM
            )
        return decoder  # type: ignore[no-any-return]

    def _batch(self, decoded: Decoded, slots: Slots) -> Any:
        self.clock.handed_over += len(slots.records)
        return self.clock.timed(HAND_OVER, super()._batch)(decoded, slots)


def seconds_a_record(pipeline: Pipeline, seconds: float) -> dict[str, float]:
    """For each stage that the pipeline has. It must have one thread."""
    timed = _TimedPipeline(**vars(pipeline))
    clock, deadline = timed.clock, time.perf_counter() + seconds
    enough = _MIN_BATCHES * (pipeline.batch_size or 1)

    def is_done() -> bool:
        return time.perf_counter() > deadline and clock.handed_over >= enough

    for epoch in itertools.takewhile(lambda _: not is_done(), itertools.count()):
        plan = timed.plan(timed.schedule(Topology(0, 1, 1)), epoch)
        with contextlib.closing(timed.run(plan, 1)) as batches:
            any(is_done() for _ in batches)

    spent = clock.seconds
    hand_over, task = spent.pop(HAND_OVER), spent.pop(_TASK)
    rest = PARSE if pipeline.reads is not None else READ  # Raw payloads are only copied out.
    if isinstance(pipeline.reads, Recipe):
        rest = DECODE if pipeline.decodes_images else TRANSFORM
    spent[rest] += task - sum(spent.values())
    each = {stage: spent[stage] / clock.decoded for stage in STAGES if stage in spent}
    return {**each, HAND_OVER: hand_over / clock.handed_over}
