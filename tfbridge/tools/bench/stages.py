"""Measuring how one thread's time divides among the stages of the real pipeline."""

from __future__ import annotations

import contextlib
import itertools
import time

from tfbridge.backends import compiling
from tfbridge.distributed.topology import Topology
from tfbridge.host import counters as stage
from tfbridge.host.counters import Counters
from tfbridge.pipeline.definition import Pipeline
from tfbridge.pipeline.runner import run_pass

_MIN_BATCHES = 3
_POLL_SECONDS = 0.2
# Those of the thread that decodes, and those of the thread that iterates.
_AHEAD_STAGES = stage.READ, stage.CRC, stage.PARSE, stage.DECODE, stage.TRANSFORM
_CONSUMER_STAGES = stage.HAND_OVER, stage.MAP_BATCHES


def time_stages(pipeline: Pipeline, min_seconds: float) -> dict[str, float]:
    """Return the seconds that a record spends in each stage that the pipeline has.

    It runs the pipeline on one thread, for at least `min_seconds` and three batches.
    """
    # Or a dataset that the user has made would be timed without kernels.
    while compiling.is_waiting():
        time.sleep(_POLL_SECONDS)
    counters = Counters()
    num_delivered = _run_for(pipeline, counters, min_seconds)
    seconds = counters.busy_seconds()
    seconds[stage.HAND_OVER] = seconds.get(stage.HAND_OVER, 0) + seconds.get(stage.PYTHON, 0)
    # More records may have been decoded than delivered, as the pipeline works ahead.
    num_records = {
        **dict.fromkeys(_AHEAD_STAGES, counters.num_samples),
        **dict.fromkeys(_CONSUMER_STAGES, num_delivered),
    }
    return {name: seconds[name] / count for name, count in num_records.items() if name in seconds}


def _run_for(pipeline: Pipeline, counters: Counters, min_seconds: float) -> int:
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
        with contextlib.closing(run_pass(pipeline, plan, cores=1, counters=counters)) as batches:
            for step, _ in enumerate(batches):
                batch_sizes.append(min(batch_size, epoch_size - step * batch_size))
                if is_done():
                    break
    return sum(batch_sizes)
