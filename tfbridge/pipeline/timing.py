"""Wrappers that put a pipeline's parts on a clock, stage by stage. They suit one thread."""

from __future__ import annotations

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tfbridge.arrays import Ints
from tfbridge.backends.selection import Backend
from tfbridge.host.prefetch import Job
from tfbridge.pipeline.parts import (
    BatchStep,
    Context,
    Decode,
    Decoder,
    Reader,
    ReaderWrapper,
    Traits,
    WrappedSource,
)
from tfbridge.pipeline.pipeline import Pipeline
from tfbridge.pipeline.steps import Batching
from tfbridge.plan.schedule import Slots
from tfbridge.records.format.payloads import Payloads

STAGES = READ, CRC, PARSE, DECODE, TRANSFORM, HAND_OVER = (
    "read",
    "CRC",
    "parse",
    "decode",
    "transform",
    "hand-over",
)
TASKS = "tasks"


class Clock:
    """The seconds spent in each stage, and the samples that were read.

    `READ` includes `CRC`, and `TASKS` includes every stage but `HAND_OVER`.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.samples = 0

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            try:
                return function(*arguments)
            finally:
                self.seconds[stage] += time.perf_counter() - started

        return call

    def around(self, pipeline: Pipeline) -> Pipeline:
        """The pipeline with each part timed. Build it with a `TimedBackend` for finer stages."""
        return dataclasses.replace(
            pipeline,
            source=WrappedSource(pipeline.source, self._reader),
            decoder=_TimedDecoder(self, pipeline.decoder),
            batching=_TimedBatching(**vars(pipeline.batching), clock=self),
        )

    def _reader(self, reader: Reader) -> Reader:
        def read(samples: Ints) -> Payloads:
            self.samples += len(samples)
            return reader.read(samples)

        return ReaderWrapper(reader, read=self.timed(READ, read))


@dataclasses.dataclass(frozen=True)
class TimedBackend(Backend):
    """A backend whose checking, parsing and pixel work are on a clock."""

    clock: Clock

    def parser(self, with_lists: bool = False) -> Any:
        return self._timed(super().parser(with_lists), check=CRC, parse=PARSE, parse_lists=PARSE)

    def pixels(self) -> Any:
        timed = self._timed(super().pixels(), sample_crops=TRANSFORM, render=TRANSFORM)
        timed.render_jpegs = None  # It would hide where decoding ends.
        return timed

    def augmenting(self, codes: Any) -> Any:
        timed = self._timed(super().augmenting(codes), draw=TRANSFORM, run=TRANSFORM)
        timed.run_jpegs = None
        return timed

    def _timed(self, module: Any, **stages: str) -> SimpleNamespace:
        timed = {name: self.clock.timed(own, getattr(module, name)) for name, own in stages.items()}
        return SimpleNamespace(**{**vars(module), **timed})


@dataclasses.dataclass(frozen=True)
class _TimedBatching(Batching):
    clock: Any = None

    def steps(self, traits: Traits) -> tuple[BatchStep, ...]:
        return tuple(self.clock.timed(HAND_OVER, step) for step in super().steps(traits))


class _TimedDecoder:
    def __init__(self, clock: Clock, decoder: Decoder) -> None:
        self._clock, self._decoder, self.traits = clock, decoder, decoder.traits

    def open(self, context: Context) -> Decode:
        decode = self._decoder.open(context)

        def job(reader: Reader, slots: Slots) -> Job:
            own = decode(reader, slots)
            return own._replace(tasks=[self._clock.timed(TASKS, task) for task in own.tasks])

        return job
