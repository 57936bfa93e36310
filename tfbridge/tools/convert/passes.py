"""Running a conversion: batches are encoded on threads, surveyed in order, and written to shards.

A key's type is known only after its last row. So a *pass* over the source stores each batch as its
own values suggest. If batches turn out to differ, it is repeated with the type that fits them all.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator

import numpy as np

from tfbridge.backends.protocols import OutColumn
from tfbridge.errors import InputError, RowError
from tfbridge.host.prefetch import map_in_order
from tfbridge.records.format.encoding import frame_records
from tfbridge.records.format.framing import OVERHEAD
from tfbridge.records.format.payloads import Payloads, frame_bounds
from tfbridge.storage.staging import OutputSet
from tfbridge.tools.common import progress
from tfbridge.tools.convert.choices import Choices
from tfbridge.tools.convert.columns import Batch
from tfbridge.tools.convert.sharding import Sharding
from tfbridge.tools.convert.sources import Source, Task
from tfbridge.tools.convert.survey import Survey
from tfbridge.writing.encoder import ColumnEncoder

# A pass that must be repeated stops at once if it has written fewer bytes than this. Otherwise it
# reads on to the end, so that the next pass is the last.
_CHEAP_TO_REPEAT = 16 << 20


class _RepeatPass(Exception):
    """Ends a pass that has stored a key as the wrong type."""


def stage_shards(
    source: Source, choices: Choices, sharding: Sharding, num_threads: int, output: OutputSet
) -> tuple[Survey, int]:
    """Write a source's rows to unpublished shards. Return their survey and the number of shards."""
    while True:
        survey = Survey(choices)
        try:
            with contextlib.closing(_run_pass(source, survey, num_threads)) as frames:
                return survey, sharding.write(frames, source.num_rows, output)
        except _RepeatPass:
            choices = survey.choices


def _run_pass(source: Source, survey: Survey, num_threads: int) -> Generator[Payloads, None, None]:
    """Yield the framed Examples of each batch. Raise `_RepeatPass` if the survey changes a type."""
    choices = survey.choices
    bytes_written = 0
    with contextlib.ExitStack() as cleanup:
        tasks = cleanup.enter_context(contextlib.closing(source.make_tasks(choices)))
        results = map_in_order(functools.partial(_run_task, ColumnEncoder()), tasks, num_threads)
        cleanup.enter_context(contextlib.closing(results))
        progress_bar = cleanup.enter_context(progress("Converting", source.num_rows, " rows"))
        for batch, frames in results:
            survey.add(batch)
            progress_bar.update(batch.size)
            if survey.choices is choices:
                bytes_written += len(frames.buffer)
                yield frames
            elif bytes_written < _CHEAP_TO_REPEAT:
                break
    if survey.choices is not choices:
        raise _RepeatPass
    if not survey.num_rows:
        raise InputError(f"{source.name} holds no rows")
    survey.finish()


def _run_task(encoder: ColumnEncoder, task: Task) -> tuple[Batch, Payloads]:
    """Read a batch, and return it with its framed records."""
    batch = task()
    columns = sorted(batch.columns, key=lambda column: column.key)
    _refuse_duplicate_keys(batch, columns)
    frames = _frame_batch(encoder, batch, columns)
    try:
        frame_bounds(frames.ends - frames.starts + OVERHEAD)  # Refuses too large a record.
    except RowError as failure:
        raise failure.at(batch.describe_row(failure.row)) from None
    batch.free_values()
    return batch, frames


def _frame_batch(encoder: ColumnEncoder, batch: Batch, columns: list[OutColumn]) -> Payloads:
    """Return a batch's frames: its columns encoded, together with what is serialized already."""
    if len(batch.payloads) == batch.size:
        return frame_records(batch.payloads.values())
    examples = encoder.encode(columns, batch.size)
    if not (batch.payloads or batch.feature_lists):
        return examples
    payloads = (
        batch.payloads.get(row, example) + batch.feature_lists.get(row, b"")
        for row, example in enumerate(examples.copies())
    )
    return frame_records(payloads)


def _refuse_duplicate_keys(batch: Batch, sorted_columns: list[OutColumn]) -> None:
    """Raise if a row has two values for one key."""
    for previous, column in zip(sorted_columns, sorted_columns[1:]):
        if previous.key == column.key and len(np.intersect1d(previous.rows, column.rows)):
            problem = "two values have this key, as `a/b` and a `b` inside `a` do. Rename one."
            raise batch.error(column.key, batch.all_rows(), int(column.rows[0]), problem)
