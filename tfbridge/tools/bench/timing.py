"""Wrappers that time each stage of a pipeline. They suit a pass on one thread."""

from __future__ import annotations

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from tfbridge.backends.selection import PARSER, Backend, Kernels
from tfbridge.host.prefetch import Job
from tfbridge.images.augment.protocols import AUGMENT_KERNELS
from tfbridge.images.imagenet.protocols import IMAGENET_KERNELS
from tfbridge.pipeline.batching import Batching
from tfbridge.pipeline.definition import Pipeline
from tfbridge.pipeline.outputs import OutputSpec
from tfbridge.pipeline.protocols import (
    Decoder,
    MakeJob,
    PassContext,
    Reader,
    ReaderWrapper,
    Source,
)
from tfbridge.pipeline.stages import Stage
from tfbridge.plan.schedule import BatchIndices

READ = "read"
CRC = "CRC"
PARSE = "parse"
DECODE = "decode"
TRANSFORM = "transform"
HAND_OVER = "hand-over"
STAGES = READ, CRC, PARSE, DECODE, TRANSFORM, HAND_OVER
TASKS = "tasks"

# For each module of kernels, the stage of each of its functions.
_STAGES_OF_KERNELS: Mapping[str, Mapping[str, str]] = {
    PARSER.numba: {"check": CRC, "parse": PARSE, "parse_lists": PARSE},
    IMAGENET_KERNELS.numba: {"sample_crops": TRANSFORM, "render": TRANSFORM},
    AUGMENT_KERNELS.numba: {"draw": TRANSFORM, "run": TRANSFORM},
}
# These decode and transform in one call, which would hide where decoding ends.
_FUSED_KERNELS = "render_jpegs", "run_jpegs"


class Clock:
    """The seconds that were spent in each stage, and the number of samples that were read.

    `READ` includes `CRC`, and `TASKS` includes every stage but `HAND_OVER`.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.samples = 0

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function, with its time added to a stage."""

        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            try:
                return function(*arguments)
            finally:
                self.seconds[stage] += time.perf_counter() - started

        return call

    def around(self, pipeline: Pipeline) -> Pipeline:
        """Return the pipeline with each part timed. A `TimedBackend` in it gives finer stages."""
        return dataclasses.replace(
            pipeline,
            source=_TimedSource(pipeline.source, self),
            decoder=_TimedDecoder(pipeline.decoder, self),
            batching=_TimedBatching(**vars(pipeline.batching), clock=self),
        )


@dataclasses.dataclass(frozen=True)
class TimedBackend(Backend):
    """A backend whose checking, parsing and pixel work are timed."""

    clock: Clock

    def load(self, kernels: Kernels) -> Any:
        module = super().load(kernels)
        stages = _STAGES_OF_KERNELS.get(kernels.numba)
        if stages is None:
            return module
        functions = {**vars(module), **dict.fromkeys(_FUSED_KERNELS)}
        for name, stage in stages.items():
            functions[name] = self.clock.timed(stage, functions[name])
        return SimpleNamespace(**functions)


class _TimedSource:
    def __init__(self, source: Source[Any], clock: Clock) -> None:
        self.info = source.info
        self._source = source
        self._clock = clock

    def open(self, shuffle: bool | str, num_workers: int = 1) -> Reader[Any]:
        return _TimedReader(self._source.open(shuffle, num_workers), self._clock)


class _TimedReader(ReaderWrapper[Any]):
    def __init__(self, reader: Reader[Any], clock: Clock) -> None:
        super().__init__(reader)
        self._clock = clock
        self._timed_read = clock.timed(READ, reader.read)

    def read(self, indices: BatchIndices) -> Any:
        self._clock.samples += indices.num_rows
        return self._timed_read(indices)


class _TimedDecoder:
    def __init__(self, decoder: Decoder[Any], clock: Clock) -> None:
        self.output = decoder.output
        self.job_limits = decoder.job_limits
        self._decoder = decoder
        self._clock = clock

    def open(self, context: PassContext) -> MakeJob[Any]:
        make_job = self._decoder.open(context)

        def make_timed_job(reader: Reader[Any], indices: BatchIndices) -> Job:
            job = make_job(reader, indices)
            return job._replace(tasks=[self._clock.timed(TASKS, task) for task in job.tasks])

        return make_timed_job


@dataclasses.dataclass(frozen=True)
class _TimedBatching(Batching):
    clock: Clock = dataclasses.field(default_factory=Clock)

    def collation(self, output: OutputSpec) -> Stage:
        stage = super().collation(output)
        return dataclasses.replace(stage, function=self.clock.timed(HAND_OVER, stage.function))
