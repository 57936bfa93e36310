"""Time an endless stream of batches. A batch is a dict whose values have a row for each record."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Batch = dict[str, Any]  # The values are tensors of whichever library made them.
Batches = Iterator[Batch]


def endless(loader: Iterable[Any]) -> Batches:
    """Yield a loader's batches, epoch after epoch. A pair becomes "image" and "label".

    Of several views, only the first is passed on, though all are made.
    """
    dataset = getattr(loader, "dataset", loader)
    for epoch in itertools.count():
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        for batch in loader:
            if isinstance(batch, dict):
                yield batch
                continue
            images, labels = batch
            if isinstance(images, list):
                images = images[0]
            yield {"image": images, "label": labels}


def records_per_second(
    batches: Batches,
    seconds: float,
    warm_up_seconds: float,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """Draw a first batch, warm up, draw for `seconds`, and return the rate by the `clock`."""
    next(batches)
    _draw_for(batches, warm_up_seconds)
    started = clock()
    count = _draw_for(batches, seconds)
    return count / (clock() - started)


def _draw_for(batches: Batches, seconds: float) -> int:
    count = 0
    deadline = time.perf_counter() + seconds
    while not count or time.perf_counter() < deadline:
        count += _count_records(next(batches))
    return count


def _count_records(batch: Batch) -> int:
    # The batch is freed on returning, so the loader can reuse its memory for the next one.
    return len(next(iter(batch.values())))
