"""Allocating the arrays of a batch, and having threads fill their rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfbridge.arrays import Array
from tfbridge.errors import remap_error_rows
from tfbridge.host.buffers import BufferPool, HostMemory
from tfbridge.host.prefetch import Job
from tfbridge.pipeline.outputs import DecodedBatch, OutputSpec
from tfbridge.plan.schedule import BatchIndices

# Writes every element of some samples' rows, or raises `RowError`.
Fill = Callable[[BatchIndices, list[Array]], None]


class FillTask(NamedTuple):
    """Work for one thread: call `fill` on each of these chunks of rows in turn."""

    fill: Fill
    chunks: Sequence[range]


class BatchBuilder:
    """Builds the batches of one pass, in reused memory. `Images`, `Tokens` and `Frames` use it."""

    def __init__(self, output: OutputSpec, memory: HostMemory) -> None:
        self._memory = memory
        self._output = output
        self._pools = [BufferPool(memory) for _ in output.arrays]
        self._row_formats = [(spec.row_shape, spec.numpy_dtype) for spec in output.arrays]

    def allocate(self, indices: BatchIndices) -> DecodedBatch:
        """Return a batch whose arrays have not been filled."""
        arrays = [
            pool.empty((indices.num_rows, *shape), dtype)
            for pool, (shape, dtype) in zip(self._pools, self._row_formats)
        ]
        return DecodedBatch(indices, self._output, arrays)

    def job(self, indices: BatchIndices, tasks: Sequence[FillTask], working_bytes: int) -> Job:
        """Return the job in which `tasks` fill a new batch.

        `working_bytes` is about how much memory they need beside the batch.
        """
        batch = self.allocate(indices)
        calls = [functools.partial(_run_task, task, batch) for task in tasks]
        batch_bytes = sum(self._memory.footprint(array.nbytes) for array in batch.values)
        return Job(calls, lambda _: batch, working_bytes + batch_bytes)


def split_rows(num_rows: int, chunk_size: int) -> list[range]:
    """Cut the rows of a batch into chunks. Only the last may be shorter."""
    rows = range(num_rows)
    return [rows[first : first + chunk_size] for first in range(0, num_rows, chunk_size)]


def _run_task(task: FillTask, batch: DecodedBatch) -> None:
    for chunk in task.chunks:
        if len(chunk) == batch.indices.num_rows:
            task.fill(batch.indices, batch.values)
            continue
        part = batch.rows(slice(chunk.start, chunk.stop))
        with remap_error_rows(chunk):
            task.fill(part.indices, part.values)
