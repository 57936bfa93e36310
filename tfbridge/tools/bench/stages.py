"""Measuring how one thread's time divides among the stages of the real pipeline."""

from __future__ import annotations

import contextlib
import itertools
import time

from tfbridge.distributed.topology import Topology
from tfbridge.pipeline.definition import Pipeline
from tfbridge.pipeline.runner import run_pass
from tfbridge.tools.bench import timing
from tfbridge.tools.bench.timing import CRC, DECODE, HAND_OVER, PARSE, READ, TRANSFORM, Clock

_MIN_BATCHES = 3


def time_stages(pipeline: Pipeline, clock: Clock, min_seconds: float) -> dict[str, float]:
    """Return the seconds that a record spends in each stage that the pipeline has.

    It runs the pipeline on one thread, for at least `min_seconds` and three batches. The pipeline's
    backend must be a `TimedBackend` on `clock`.
    """
    num_delivered = _run_for(clock.around(pipeline), min_seconds)

    seconds = clock.seconds
    hand_over_seconds = seconds.pop(HAND_OVER)
    task_seconds = seconds.pop(timing.TASKS)
    seconds[READ] -= seconds[CRC]  # The clock counts it in both.
    untimed_stage = _untimed_stage(pipeline, has_parse=PARSE in seconds)
    seconds[untimed_stage] += task_seconds - sum(seconds.values())

    # More records may have been read than delivered, as the pipeline works ahead.
    per_record = {
        stage: seconds[stage] / clock.samples for stage in timing.STAGES if stage in seconds
    }
    per_record[HAND_OVER] = hand_over_seconds / num_delivered
    return per_record


def _run_for(pipeline: Pipeline, min_seconds: float) -> int:
    """Take batches, over as many epochs as that needs, and return the number of their records."""
    deadline = time.perf_counter() + min_seconds
    batch_size = pipeline.batching.size or 1
    epoch_size = pipeline.order.size
    batch_sizes: list[int] = []

    def is_done() -> bool:
        return time.perf_counter() > deadline and len(batch_sizes) >= _MIN_BATCHES

    for epoch in itertools.count():
        if is_done():
            break
        plan = pipeline.order.plan(pipeline.schedule(Topology(0, 1, 1)), epoch)
        with contextlib.closing(run_pass(pipeline, plan, cores=1)) as batches:
            for step, _ in enumerate(batches):
                batch_sizes.append(min(batch_size, epoch_size - step * batch_size))
                if is_done():
                    break
    return sum(batch_sizes)


def _untimed_stage(pipeline: Pipeline, has_parse: bool) -> str:
    """Return the stage that is charged with the part of the tasks' time that no timer covers."""
    decoder = pipeline.decoder
    if decoder.output.arrays:  # It does more than parse.
        if decoder.job_limits.decodes_images:
            return DECODE
        return TRANSFORM
    if has_parse:
        return PARSE
    return READ  # Raw payloads are only copied out.
