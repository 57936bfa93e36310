"""Where one thread's time goes, measured inside the real pipeline."""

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


def seconds_a_record(pipeline: Pipeline, clock: Clock, seconds: float) -> dict[str, float]:
    """Return the seconds that a record spends in each stage that the pipeline has.

    It runs the pipeline on one thread, for at least `seconds` and three batches. The pipeline's
    backend must be a `TimedBackend` on `clock`.
    """
    timed, deadline = clock.around(pipeline), time.perf_counter() + seconds
    size, total, counts = pipeline.batching.size or 1, pipeline.order.size, list[int]()

    def is_done() -> bool:
        return time.perf_counter() > deadline and len(counts) >= _MIN_BATCHES

    for epoch in itertools.takewhile(lambda _: not is_done(), itertools.count()):
        plan = timed.order.plan(timed.schedule(Topology(0, 1, 1)), epoch)
        with contextlib.closing(run_pass(timed, plan, cores=1)) as batches:
            for step, _ in enumerate(batches):
                counts.append(min(size, total - step * size))
                if is_done():
                    break

    spent, decoder = clock.seconds, pipeline.decoder
    hand_over, tasks = spent.pop(HAND_OVER), spent.pop(timing.TASKS)
    spent[READ] -= spent[CRC]
    rest = PARSE if PARSE in spent else READ  # Raw payloads are only copied out.
    if decoder.output.arrays:  # It does more than parse.
        rest = DECODE if decoder.job_limits.decodes_images else TRANSFORM
    spent[rest] += tasks - sum(spent.values())
    each = {stage: spent[stage] / clock.samples for stage in timing.STAGES if stage in spent}
    return {**each, HAND_OVER: hand_over / sum(counts)}
