"""Decoding several small batches as one job, since a job has a fixed cost in Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tfbridge.errors import RowError, among
from tfbridge.pipeline.parts import Decoded, Traits
from tfbridge.plan.schedule import Slots

_MAX_STORED_BYTES = 1 << 20


def records_a_job(batch_size: int, traits: Traits, slots: Slots) -> int:
    """Return the records, in whole batches, that each job over these slots should take."""
    fitting = _MAX_STORED_BYTES * len(slots.records) // max(slots.num_bytes, 1)
    most = min(traits.max_bundle, fitting) if traits.has_batches else 0
    return batch_size * max(most // batch_size, 1)


def unbundled(
    result: Callable[[], Any], slots: Slots, batch_size: int, decode_now: Callable[[Slots], Decoded]
) -> Iterator[Decoded]:
    """Yield each batch of a job's `result`. If that fails, those before the fault still come."""
    rows = range(len(slots.records))
    batches = [slice(first, first + batch_size) for first in rows[::batch_size]]
    try:
        whole = result()
    except RowError as failure:
        for batch in batches[: failure.row // batch_size]:
            with among(rows[batch]):
                decoded = decode_now(slots.rows(batch))
            yield decoded
        raise
    yield from map(whole.rows, batches)
