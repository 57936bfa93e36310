"""Wrapping the jobs and the collation of a pass, so that their time is counted by stage."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tfbridge.host import counters as stage
from tfbridge.host.counters import Counters, timed
from tfbridge.host.prefetch import Job
from tfbridge.pipeline.definition import Pipeline


class PassTimer:
    """Times one process's part of a pass. Sources and decoders time finer stages inside it."""

    def __init__(self, pipeline: Pipeline, counters: Counters, num_threads: int) -> None:
        self._counters = counters
        self._num_threads = num_threads
        self._task_stage = _main_stage(pipeline)
        self._consumer_stage = stage.PYTHON if runs_user_code(pipeline) else stage.HAND_OVER

    def timed_job(self, job: Job, num_samples: int) -> Job:
        """Return the job with its tasks and its finishing timed."""
        if not job.tasks:
            self._counters.add_samples(num_samples)
        share = num_samples / max(len(job.tasks), 1)
        tasks = [functools.partial(self._run_task, task, share) for task in job.tasks]
        return Job(tasks, functools.partial(self.in_consumer, job.finish), job.size)

    def in_consumer(self, function: Callable[[Any], Any], argument: object) -> Any:
        """Call a function that is part of handing a batch over."""
        with timed(self._consumer_stage, self._counters):
            return function(argument)

    def _run_task(self, task: Callable[[], Any], num_samples: float) -> Any:
        with timed(self._task_stage, self._counters, self._num_threads):
            result = task()
        self._counters.add_samples(num_samples)
        return result


def runs_user_code(pipeline: Pipeline) -> bool:
    """Return whether making a batch of what was decoded runs a user's transform or `collate_fn`."""
    has_transform = pipeline.decoder_with_sample_stages().output.runs_user_code
    return has_transform or pipeline.batching.collate_fn is not None


def _main_stage(pipeline: Pipeline) -> str:
    """Return the stage that is charged with whatever a task does outside the finer ones."""
    decoder = pipeline.decoder
    if decoder.job_limits.decodes_images:
        return stage.DECODE
    return stage.TRANSFORM if decoder.output.arrays else stage.READ
