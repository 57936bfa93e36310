"""Passes over a source: batches are encoded on threads, surveyed in order, and dealt into shards.

A key's type is known only after its last row. So a pass stores each batch as its own values ask,
and is made again, with the type that fits them all, if batches turn out to differ.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator

import numpy as np

from tfbridge.backends.selection import Backend, backend_for
from tfbridge.errors import InputError, RowError
from tfbridge.records.format.framing import OVERHEAD
from tfbridge.records.format.payloads import Payloads, frame_bounds
from tfbridge.storage.staging import OutputSet
from tfbridge.tools.common import in_order, progress
from tfbridge.tools.convert.columns import Batch, Choices
from tfbridge.tools.convert.sharding import Sharding
from tfbridge.tools.convert.sources import Source, Task
from tfbridge.tools.convert.survey import Survey

# Past this, a pass that has failed still reads to its end, so that the next is the last.
_CHEAP_TO_REPEAT = 16 << 20
_BYTES_A_VALUE = 64  # What `backend_for` would call as much work as one value in Python.


class _Revised(Exception):
    """The end of a pass that has stored a key as the wrong kind."""


def stage(
    source: Source, choices: Choices, sharding: Sharding, num_threads: int, output: OutputSet
) -> tuple[Survey, int]:
    """Write a source's rows to staged shards. Return what they showed, and the number of shards."""
    while True:
        survey = Survey(choices)
        try:
            with contextlib.closing(_frames(source, survey, num_threads)) as frames:
                return survey, sharding.write(frames, source.num_rows, output)
        except _Revised:
            choices = survey.choices


def _frames(source: Source, survey: Survey, num_threads: int) -> Generator[Payloads, None, None]:
    choices, encoder, written = survey.choices, _Encoder(), 0
    with contextlib.ExitStack() as held:
        tasks = held.enter_context(contextlib.closing(source.tasks(choices)))
        results = held.enter_context(contextlib.closing(in_order(encoder, tasks, num_threads)))
        bar = held.enter_context(progress("Converting", source.num_rows, " rows"))
        for batch, frames in results:
            survey.add(batch)
            bar.update(batch.size)
            if survey.choices is choices:
                written += len(frames.buffer)
                yield frames
            elif written < _CHEAP_TO_REPEAT:
                break
    if survey.choices is not choices:
        raise _Revised
    if not survey.rows:
        raise InputError(f"{source.name} holds no rows")
    survey.finish()


class _Encoder:
    """Runs tasks and encodes their batches, with Numba once there is enough work for it."""

    def __init__(self) -> None:
        self._work = 0

    def __call__(self, task: Task) -> tuple[Batch, Payloads]:
        batch = task()
        columns = sorted(batch.columns, key=lambda column: column.key)
        for before, column in zip(columns, columns[1:]):
            if before.key == column.key and len(np.intersect1d(before.rows, column.rows)):
                problem = "two values have this key, as `a/b` and a `b` inside `a` do. Rename one."
                raise batch.error(column.key, batch.all_rows(), int(column.rows[0]), problem)
        self._work += sum(_BYTES_A_VALUE * len(own.rows) + own.numbers.nbytes for own in columns)
        frames = Backend(backend_for(self._work)).encoder()(columns, batch.size)
        try:
            frame_bounds(frames.ends - frames.starts + OVERHEAD)
        except RowError as failure:
            raise failure.at(batch.place(batch.all_rows(), failure.row)) from None
        batch.columns = []
        return batch, frames
