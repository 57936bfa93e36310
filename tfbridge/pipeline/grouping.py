"""Cutting the steps of a pass into groups of samples. One job decodes each group.

A group is usually one batch. Small batches are bundled, because a job has a fixed cost in Python.
A dataset without a batch size is decoded in groups of single samples, for the same reason.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from tfbridge.errors import RowError, remap_error_rows
from tfbridge.pipeline.outputs import DecodedBatch
from tfbridge.pipeline.protocols import JobLimits, Reader
from tfbridge.plan.schedule import BatchIndices, EpochPlan

# Planning lets go of the GIL many times, so many steps are planned at once.
_STEPS_PLANNED = 32
_MIN_SAMPLES_PLANNED = 8192
_MAX_SAMPLES_PLANNED = 32768
_MAX_BUNDLE_BYTES = 1 << 20


def plan_groups(
    plan: EpochPlan, steps: range, reader: Reader[object], batch_size: int | None, limits: JobLimits
) -> Iterator[BatchIndices]:
    """Yield the groups of these steps, with the stored size of each sample."""
    step_size = batch_size or 1
    num_planned = min(max(_STEPS_PLANNED * step_size, _MIN_SAMPLES_PLANNED), _MAX_SAMPLES_PLANNED)
    steps_at_once = max(num_planned // step_size, 1)
    for first in range(0, len(steps), steps_at_once):
        indices = plan.indices(steps[first : first + steps_at_once])
        indices = indices._replace(sizes=reader.sizes(indices.records))
        if batch_size is None:
            starts = _sample_group_starts(indices, limits)
        else:
            starts = _bundle_starts(indices, batch_size, limits)
        for start, stop in zip(starts, [*starts[1:], None]):
            yield indices.rows(slice(start, stop))


def split_bundle(
    take_result: Callable[[], DecodedBatch],
    bundle: BatchIndices,
    batch_size: int,
    decode_now: Callable[[BatchIndices], DecodedBatch],
) -> Iterator[DecodedBatch]:
    """Yield each batch of a bundle. If its job failed, the batches before the fault still come."""
    rows = range(bundle.num_rows)
    batches = [slice(first, first + batch_size) for first in rows[::batch_size]]
    try:
        decoded = take_result()
    except RowError as failure:
        for batch in batches[: failure.row // batch_size]:
            with remap_error_rows(rows[batch]):
                intact = decode_now(bundle.rows(batch))
            yield intact
        raise
    yield from map(decoded.rows, batches)


def _sample_group_starts(indices: BatchIndices, limits: JobLimits) -> list[int]:
    # Counting a small sample as this large keeps a group within `max_samples` too.
    least_size = limits.max_bytes // limits.max_samples
    sizes = np.maximum(indices.sizes, least_size)
    group_numbers = (np.cumsum(sizes) - sizes) // limits.max_bytes
    starts: list[int] = np.flatnonzero(np.diff(group_numbers, prepend=-1)).tolist()
    return starts


def _bundle_starts(indices: BatchIndices, batch_size: int, limits: JobLimits) -> list[int]:
    num_fitting = _MAX_BUNDLE_BYTES * indices.num_rows // max(indices.num_bytes, 1)
    max_samples = min(limits.max_bundled_samples, num_fitting)
    num_batches = max(max_samples // batch_size, 1)
    return list(range(0, indices.num_rows, num_batches * batch_size))
